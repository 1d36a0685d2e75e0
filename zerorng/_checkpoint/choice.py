"""Whose saved state a rank takes, where the saved ranks held different ones.

At the same layout each rank takes its own. At another it takes the first replica's, and what differed along a
dimension whose size has changed has no right owner: it is refused, unless it is of a kind that is safe to pick from.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

from zerorng._checkpoint import manifest, values
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import VALUE, Entry, Variant
from zerorng._checkpoint.places import DP, GUESS, PP, SP, TP, Places
from zerorng._checkpoint.reader import Checkpoint, SavedTensor
from zerorng._checkpoint.values import Keys, Node


class Choice:
    """One saved object, as the rank `rank` of the layout `now` sees it."""

    def __init__(self, checkpoint: Checkpoint, name: str, entry: Entry, now: Places, rank: int) -> None:
        self.name, self.entry, self.notices = name, entry, list[str]()
        self._checkpoint, self._now = checkpoint, now
        saved = self._saved = checkpoint.manifest.places
        own = saved.counterpart(now, rank)
        self._rank = saved.nearest(now, rank) if own is None else own
        self.variant = checkpoint.variant(entry, self._rank)
        self.variant_number = entry.numbers[self._rank]
        if own is None:
            self._check_layout()

    def decode(self, on_tensor: Callable[[Keys, SavedTensor], Any] = lambda _, saved: saved.read()) -> Any:
        """The saved value, with what `on_tensor` gives for each tensor."""

        def tensor_at(keys: Keys, node: Node) -> Any:
            leaves = [manifest.leaf_of(node, self._checkpoint.tensors)]
            if leaves[0].is_shard:
                parts = {leaf for v in self._siblings if (leaf := v.leaves.get(keys)) and leaf.is_shard}
                claims = Counter(leaf.box for leaf in parts)
                leaves += sorted(leaf for leaf in parts if claims[leaf.box] == 1)  # Else it is unknown which is ours.
            return on_tensor(keys, SavedTensor(self._checkpoint, values.name_of(self.name, keys), leaves))

        return values.decode(self.variant.state, tensor_at)

    @cached_property
    def _siblings(self) -> list[Variant]:
        """With no init and no optimizer, the tensor groups are unknown, and any rank may have held a DTensor's part."""
        return self._variants(DP if self._saved.source == GUESS else TP)

    def _variants(self, *dimensions: int) -> list[Variant]:
        ranks = self._saved.along(self._rank, *dimensions)
        return list(dict.fromkeys(self._checkpoint.variant(self.entry, rank) for rank in ranks))

    def _check_layout(self) -> None:
        saved, now = self._saved, self._now
        if saved.sizes[PP] != now.sizes[PP]:
            self._settle(_differences(self._variants(PP)), "pipeline stages")
        if saved.sizes[TP] != now.sizes[TP]:
            found = [keys for keys in _differences(self._variants(TP)) if not self._is_state_of_unsplit(keys)]
            self._settle(found, "the ranks of a tensor group", " Only DTensors say how they are split.")
        found = _differences(self._variants(DP, SP))
        if found and all(keys and keys[0] in self.variant.buffers for keys in found):
            self.notices.append(
                f"Buffers such as {values.name_of(self.name, found[0])} differed between the saved replicas. All "
                "now have the first one's."
            )
        else:
            self._settle([keys for keys in found if not keys or keys[0] not in self.variant.buffers], "replicas")

    def _is_state_of_unsplit(self, keys: Keys) -> bool:
        """Each rank of a tensor group saves its own copy of a replicated parameter's state. Any one will do."""
        parameters = self.variant.parameters
        is_state = len(keys) == 3 and keys[0] == "state" and keys[1] in range(len(parameters))
        return self.variant.is_sharded and is_state and not parameters[keys[1]].is_split

    def _settle(self, found: list[Keys], between: str, hint: str = "") -> None:
        if not found:
            return
        what = f"{values.name_of(self.name, found[0])} differed between {between} when it was saved on {self._saved}"
        if self.entry.kind != VALUE:
            raise CheckpointError(
                f"{what}, so it can't be dealt out to {self._now}.{hint} Load at the layout that saved it, or leave "
                f"{self.name} out."
            )
        self.notices.append(f"{what}. All now have the first one's.")


def _differences(variants: list[Variant]) -> list[Keys]:
    """Where variants disagree. Different parts of one DTensor don't."""
    if len(variants) == 1:
        return []
    outline = _outline(variants[0].state)
    if any(_outline(variant.state) != outline for variant in variants[1:]):
        return [()]
    found = []
    for keys in variants[0].leaves:
        leaves = [leaf for variant in variants if (leaf := variant.leaves.get(keys))]
        distinct = {leaf for leaf in leaves if leaf.box.numel or not leaf.is_shard}
        boxes = {leaf.box if leaf.is_shard else None for leaf in distinct}
        if len(leaves) < len(variants) or len(distinct) > len(boxes):
            found.append(keys)
    return found


def _outline(node: Node) -> Node:
    """A node without its tensors."""
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if isinstance(node, dict):
        return {tag: None if tag in ("tensor", "shard") else _outline(body) for tag, body in node.items()}
    return node
