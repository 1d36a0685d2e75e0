"""Deciding what the ranks do next, from what each of them requests. Pure: every rank reaches the same answer.

The request of the rank that is furthest behind is granted, and the ranks that are ahead take part with nothing to
add. So a step happens only once every backward pass before it has.
"""

import functools
import itertools
import operator
from typing import Any, NamedTuple, cast

from zerorng._errors import PeerError, RankMismatchError
from zerorng._messages import name_ranks
from zerorng._protocol import edits
from zerorng._protocol.requests import RESCAN, Barrier, Decision, Joined, Progress, Proposal, Quit, Read, Reduce, Step
from zerorng.comm._control.differences import different_calls, require_equal
from zerorng.comm._control.endpoint import stopped


class GradientConflict(RankMismatchError):
    """The error for a gradient that has no single right value any more. Every rank discards it."""


class _Party(NamedTuple):
    """Ranks that made the same proposal: the first few of them, and how many there are."""

    proposal: Proposal
    ranks: list[int]
    size: int


def decide(distinct: list[list[Any]], own: Proposal) -> Decision:
    """The decision, given `group_equal` of all ranks' proposals as JSON."""
    parties = [_Party(Proposal.from_json(row), ranks, size) for row, ranks, size in distinct]
    try:
        return _choose(parties, own)
    except RankMismatchError as mismatch:
        for proposal, ranks, size in parties:
            if isinstance(proposal.request, Quit):
                who = name_ranks(ranks, size).capitalize()
                raise PeerError(stopped(who, "its program", proposal.request.error)) from None
        if any(proposal.mishap != own.mishap for proposal, _, _ in parties):
            raise type(mismatch)(f"{_mishaps(parties)} What followed: {mismatch}") from None
        raise


def _mishaps(parties: list[_Party]) -> str:
    told = [f"On {name_ranks(ranks, size)}, {each.mishap}." for each, ranks, size in parties if each.mishap]
    return (
        f"{' '.join(told[:3])} The other ranks went on with the step, and a rank can't clear, repeat or skip its part "
        "alone. Catch the error inside a zerorng.microbatches() loop, call loop.record(failures=1), and skip the step "
        'on every rank if loop.sums has "failures".'
    )


def _choose(parties: list[_Party], own: Proposal) -> Decision:
    if fault := next((party.proposal.fault for party in parties if party.proposal.fault), None):
        raise GradientConflict(fault)
    live = [key for key in parties[0].proposal.logs if all(key in party.proposal.logs for party in parties)]

    # When all have joined, the ranks that have only just done so know the last edits.
    active = [party for party in parties if not isinstance(party.proposal.request, Joined)]
    active = active or [party for party in parties if party.proposal.request == Joined(is_last=True)]
    if any(_may_lack_clears(party.proposal, active, live) for party in active):
        return Decision(RESCAN, own.progress, {key: [] for key in live}, is_granted=False, is_unanimous=False)
    if served := [party for party in active if isinstance(party.proposal.request, Reduce | Read)]:
        leader = min(served, key=lambda party: _advancement(party.proposal, live))
    else:
        leader = max(active, key=lambda party: _advancement(party.proposal, live))
        _require_same_call(active, parties)
    agreed = {key: _edits_to_make(leader.proposal, active, key) for key in live}
    _require_edits(leader, agreed, active)

    request, progress, logs, *_ = leader.proposal
    chosen = Proposal(request, progress, {key: logs[key] for key in live})
    if isinstance(request, Reduce):
        asked = [party.proposal.request for party in served if _is_granted(party.proposal, chosen)]
        request = _merged(request, cast(list[Reduce], asked), live, are_all=len(asked) == len(active))
    is_unanimous = all(_is_granted(party.proposal, chosen) for party in parties)
    if isinstance(request, Step):  # A rank that has joined could not save with the others, so a stop waits for it.
        masks = [getattr(party.proposal.request, "signals", 0) for party in parties]
        request = Step(request.facts, functools.reduce(operator.or_, masks) if is_unanimous else 0)
    joined = sum(party.size for party in parties if isinstance(party.proposal.request, Joined))
    return Decision(request, progress, agreed, _is_granted(own, chosen), is_unanimous, joined)


def _merged(leading: Reduce, asked: list[Reduce], live: list[str], *, are_all: bool) -> Reduce:
    """The one reduction that serves all who `asked`."""
    wanted = [key for key in live if any(key in each.optimizer_ids for each in asked)]
    is_shared = are_all and all(each.assigned == leading.assigned for each in asked)
    masks = {key: functools.reduce(operator.or_, (int(each.wide.get(key, "0"), 16) for each in asked)) for key in live}
    wide = {key: hex(mask) for key, mask in masks.items() if mask}
    return Reduce(wanted, any(each.may_repeat for each in asked), leading.assigned if is_shared else None, wide)


def _may_lack_clears(reader: Proposal, active: list[_Party], live: list[str]) -> bool:
    """Whether a rank that reads without a scan may have made clears that another has logged.

    One that has cleared the very gradient that is being read is ahead in any case.
    """
    request = reader.request
    if not isinstance(request, Read) or request.is_scanned or len(active) == 1:
        return False
    own = {key: edits.touched(reader.logs[key], edits.CLEAR) for key in live}
    for party in active:
        theirs = {key: edits.touched(party.proposal.logs[key], edits.CLEAR) for key in live}
        is_ahead = theirs.get(request.optimizer_id, 0) >> (request.index or 0) & 1
        if not is_ahead and any(theirs[key] & ~own[key] for key in live):
            return True
    return False


def _edits_to_make(leader: Proposal, active: list[_Party], key: str) -> list[edits.Edit]:
    """The leader's log. A read leaves out clears of other gradients if a rank must read before it can log them."""
    request, log, unseen = leader.request, leader.logs[key], 0
    if not isinstance(request, Read) or request.to_edit or len(active) == 1:
        return log
    for proposal, _, _ in active:
        if isinstance(proposal.request, Read) and proposal.request.index is not None:
            unseen |= ~edits.touched(proposal.logs[key], edits.CLEAR)
    if request.index is not None and request.optimizer_id == key:
        unseen &= ~(1 << request.index)
    log = [edit._replace(mask=edit.mask & ~unseen) if edit.op == edits.CLEAR else edit for edit in log]
    return [edit for edit in log if edit.mask]


def are_one_proposal(distinct: list[list[Any]]) -> bool:
    """Whether all ranks have proposed the same, whatever signals they have caught."""
    if len(distinct) == 1:
        return True
    first, *others = (_without_signals(Proposal.from_json(row)) for row, _, _ in distinct)
    return all(other == first for other in others)


def _without_signals(proposal: Proposal) -> Proposal:
    return proposal._replace(request=Step(proposal.request.facts)) if isinstance(proposal.request, Step) else proposal


def _is_granted(own: Proposal, chosen: Proposal) -> bool:
    if own.request.call != chosen.request.call:
        return False
    if any(edits.after(log, own.logs[key]) != [] for key, log in chosen.logs.items()):
        return False
    if isinstance(own.request, Reduce):
        return own.progress == chosen.progress
    return not isinstance(own.request, Read) or own.request == chosen.request


def _advancement(proposal: Proposal, live: list[str]) -> tuple[list[int], Progress, int]:
    """How far a rank's program has come: edits and progress only grow as it runs.

    Clears count last, since ranks notice them at different times. At the same point a read waits for others' backward
    passes, and one that all ranks must make for their other reads.
    """
    edited = [0, 0]
    for edit in (edit for key in live for edit in proposal.logs[key]):
        edited[edit.op == edits.CLEAR] += edit.mask.bit_count()
    if not isinstance(request := proposal.request, Read):
        return edited, proposal.progress, 0
    return edited, proposal.progress, 1 + (request.to_edit or request.offer is not None)


def _require_same_call(active: list[_Party], everyone: list[_Party]) -> None:
    first = active[0].proposal.request
    present = active if isinstance(first, Step | Joined) else everyone
    if any(party.proposal.request.call != first.call for party in present):
        raise different_calls([[proposal.request.call, ranks, size] for proposal, ranks, size in present])
    facts = [[getattr(proposal.request, "facts", None), ranks, size] for proposal, ranks, size in active]
    require_equal(facts, first.call, "Make it the same on every rank.")


def _require_edits(leader: _Party, agreed: dict[str, list[edits.Edit]], active: list[_Party]) -> None:
    for party, key in itertools.product(active, agreed):
        ours, theirs = agreed[key], party.proposal.logs[key]
        if edits.after(ours, theirs) is None:
            same = edits.common_length(ours, theirs)
            raise GradientConflict(
                f"{_strayed(leader, party)}Ranks treated the gradient differently: "
                f"{name_ranks(leader.ranks, leader.size)} did {edits.describe(ours[same:])}, but "
                f"{name_ranks(party.ranks, party.size)} did {edits.describe(theirs[same:])}. "
                "The gradient is shared, so every rank must clear, clip, scale and assign it alike. If a rank "
                "may have no gradient of its own, clip with max_grad_norm=. The gradient has been discarded."
            )


def _strayed(*parties: _Party) -> str:
    """A rank that leaves out a call which all must make, and goes on to clear its gradient, shows first by that."""
    calls = [[proposal.request.call, ranks, size] for proposal, ranks, size in parties]
    is_left_out = calls[0][0] != calls[1][0] and any(isinstance(each.proposal.request, Barrier) for each in parties)
    return f"{different_calls(calls)} On their way there: " if is_left_out else ""
