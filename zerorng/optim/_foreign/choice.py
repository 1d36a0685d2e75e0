"""Building an optimizer of the user's class on the real parameters, and choosing its partition."""

import contextlib
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from zerorng._grads.params import SPLIT
from zerorng.optim._foreign.instance import Maker, Others, copier_of, refers_to, settings_of
from zerorng.optim._foreign.probe import Finding, Unfit, probe
from zerorng.optim._foreign.sample import copy_option
from zerorng.optim._options import ELEMENTS, NONE, PARTITIONS
from zerorng.optim._param_groups import Group


class Origin(NamedTuple):
    """A class, the arguments that build it if they are known, and an optimizer of it once there is one."""

    kind: Any
    arguments: dict[str, Any] | None
    optimizer: Optimizer | None = None

    def built_on(self, groups: list[Group]) -> "Origin":
        """With an optimizer, whose groups take the place of `groups`."""
        if self.optimizer is not None:
            return self
        names = {
            p: name for group in groups for p, name in zip(group["params"], group.get("param_names", ()), strict=False)
        }
        optimizer = self.make([{key: value for key, value in each.items() if key != "param_names"} for each in groups])
        for group in optimizer.param_groups if names else ():
            group["param_names"] = [names[param] for param in group["params"]]
        return self._replace(optimizer=optimizer)

    def make(self, groups: list[Group]) -> Optimizer:
        """Some classes take only a plain list, so they get one where that says the same."""
        is_bare = len(groups) == 1 and groups[0].keys() == {"params"}
        made: Optimizer = self.kind(groups[0]["params"] if is_bare else groups, **self.arguments or {})
        return made


class Choice:
    """The partition of a foreign class, and the check that it stays right as the program changes the groups."""

    def __init__(self, origin: Origin, groups: list[Group], asked: str | None, *, has_tensor_group: bool) -> None:
        self._name, self._is_asked, self._has_tensor_group = origin.kind.__name__, asked is not None, has_tensor_group
        self._makers = _makers(origin, groups, self._is_asked)
        self._first = [{key: copy_option(value) for key, value in g.items() if key != "params"} for g in groups[:1]]
        self.finding = self._probe(groups, PARTITIONS if asked is None else [asked])

    def make(self, groups: list[Group]) -> Optimizer:
        """An optimizer like the program's, on other parameters."""
        if not self._makers:
            raise ValueError(
                f"A blank state of this {self._name} can't be made. Use zerorng.save() and zerorng.load()."
            )
        return self._makers[0](groups)

    def confirm(self, groups: list[Group]) -> None:
        """Raise if the partition would be wrong for these groups."""
        found, written = self.finding, self.finding.written
        if found.partition == NONE and not self._has_tensor_group:
            return
        start = {key: value for key, value in self._first[0].items() if key in written}
        fresh = [{key: value for key, value in group.items() if key not in written} | start for group in groups]
        now = self._probe(fresh, [found.partition], found)
        if unknown := now.scalars - found.scalars:
            raise ValueError(
                f"With its options as they are now, {self._name} keeps {min(unknown)!r}, which it did not when it was "
                'built. Build it with these from the start, or pass partition="tensors".'
            )
        others = Others.HIDDEN if Others.HIDDEN in (now.others, found.others) else now.others
        self.finding = found._replace(others=others, idles=now.idles or found.idles, written=written | now.written)

    def _probe(self, groups: list[Group], candidates: Sequence[str], earlier: Finding | None = None) -> Finding:
        is_split = self._has_tensor_group and any(group.get("tensor_parallel") == SPLIT for group in groups)
        is_asked = self._is_asked or earlier is not None  # A doubt is not enough to stop a run.
        try:
            return probe(self._makers, groups, candidates, is_asked=is_asked, is_split=is_split, earlier=earlier)
        except Unfit as unfit:
            if candidates[-1] == NONE:
                raise ValueError(
                    f"{self._name} can't train parameters that are split over a tensor group: {unfit}, so the group's "
                    "copies of the other parameters would drift apart. Give the split ones their own optimizer."
                ) from unfit.__cause__
            claim = "is not elementwise" if candidates[0] == ELEMENTS else "can't be sharded by tensors"
            if earlier is not None:
                raise ValueError(
                    f"With its parameters and options as they are now, {self._name} {claim}: {unfit}. Build it with "
                    'these from the start, or pass partition="none".'
                ) from unfit.__cause__
            right = probe(self._makers, groups, PARTITIONS[PARTITIONS.index(candidates[0]) + 1 :], is_asked=False)
            raise ValueError(
                f'{self._name} {claim}: {unfit}. Pass partition="{right.partition}", or leave partition out.'
            ) from unfit.__cause__


def _makers(origin: Origin, groups: list[Group], is_asked: bool) -> list[Maker]:
    """Ways to build the optimizer on a sample. There is none if it tells the real parameters apart by identity."""
    ids = {id(param) for group in groups for param in group["params"]}
    options = [value for group in groups for key, value in group.items() if key != "params"]
    if not is_asked and refers_to([options, origin.arguments], ids):
        return []
    makers: list[Maker] = []
    if (arguments := origin.arguments) is not None:
        kept = {name: copy_option(value) for name, value in arguments.items()}
        makers.append(lambda each: Origin(origin.kind, {k: copy_option(v) for k, v in kept.items()}).make(each))
    if origin.optimizer is not None and not refers_to(settings_of(origin.optimizer), ids):
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            makers.append(copier_of(origin.optimizer))
    return makers
