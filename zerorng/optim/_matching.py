"""Putting each group's parameters in one order on all ranks, whatever order a `set` has given them."""

from typing import Any

from zerorng._grads.comms import Channels
from zerorng.comm._control.channel import Channel
from zerorng.optim._drift import quick_checksum
from zerorng.optim._param_groups import Group

_WHAT = "matching the parameters"
_UNMATCHED = (
    "Ranks list the parameters in different orders, as happens when they come from a set, and %s. "
    "Build the groups in the order of model.named_parameters()%s."
)
_ALIKE = _UNMATCHED % ("some can't be told apart", ", or pass model= to the optimizer")
_ACROSS = _UNMATCHED % ("not only within each group", "")
_Labels = list[list[str]]  # by group


def match_parameters(groups: list[Group], names: dict[int, str], channels: Channels) -> str | None:
    """Rearrange groups that ranks list differently, or return why that can't be done. Collective.

    Groups that all ranks list alike stay as they are. `names` is by `id`, in the model's order.
    """
    problem = None
    for channel in (channels.data, channels.tensor):
        if channel is not None and channel.size > 1:
            problem = _match(groups, names, channel) or problem
    return problem


def _match(groups: list[Group], names: dict[int, str], channel: Channel) -> str | None:
    """Names tell parameters apart, or failing that their values, which are equal if ranks shared a seed."""
    places, problem = {key: place for place, key in enumerate(names)}, None
    for by_value in (False, True):
        labels = [_labels(group, names, by_value) for group in groups]
        preferred = [
            [label for _, label in sorted(zip([places.get(id(p), 0) for p in group["params"]], own, strict=True))]
            for group, own in zip(groups, labels, strict=True)
        ]
        orders, found = channel.reduce([labels, preferred], _compare, _WHAT)
        if orders is not None:
            for group, own, wanted in zip(groups, labels, orders, strict=True):
                _rearrange(group, own, wanted)
            return None
        problem = found or problem
    return problem


def _labels(group: Group, names: dict[int, str], by_value: bool) -> list[str]:
    labels = group.get("param_names") or [names.get(id(param), "") for param in group["params"]]
    if not by_value:
        return list(labels)
    return [f"{label} {quick_checksum(param)}" for label, param in zip(labels, group["params"], strict=True)]


def _compare(rows: list[list[_Labels]]) -> tuple[_Labels | None, str | None]:
    """The order for each group, if the labels settle it; else what is wrong, if they show that anything is."""
    by_rank, preferred = [labels for labels, _ in rows], rows[0][1]
    contents = [[sorted(group) for group in labels] for labels in by_rank]
    if any(own != contents[0] for own in contents):
        return None, _ACROSS if all(sorted(own) == sorted(contents[0]) for own in contents) else None
    differs = [any(own != alike[0] for own in alike) for alike in zip(*by_rank, strict=True)]
    every = [label for group in preferred for label in group]
    if len(set(every)) < len(every):
        return None, _ALIKE if any(differs) else None
    return [new if moved else old for old, new, moved in zip(by_rank[0], preferred, differs, strict=True)], None


def _rearrange(group: dict[str, Any], labels: list[str], wanted: list[str]) -> None:
    places = {label: place for place, label in enumerate(labels)}
    for key in group.keys() & {"params", "param_names"}:
        group[key] = [group[key][places[label]] for label in wanted]
