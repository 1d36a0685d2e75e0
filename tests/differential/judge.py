"""Running a script both ways, and deciding whether the port matched DDP, was told, or failed."""

import re
from dataclasses import dataclass

import torch

from tests.differential.causes import CAUSES
from tests.differential.habits import Script, simpler
from tests.differential.source import text
from tests.differential.stage import play
from tests.ranks import Pool

LIMIT_S = 40
MUST_BE_EQUAL = ("split", "order")  # on both ranks, if they always were under DDP
MUST_DIFFER = ("batch", "mask", "noise")  # between ranks, likewise
MUST_BE_NEW = ("order", "mask", "noise")  # from one draw to the next, likewise


@dataclass
class Verdict:
    """How a port differed from DDP, what it heard, and the `faults`: what is wrong with that."""

    script: Script
    differences: set
    heard: list
    faults: set

    @property
    def outcome(self):
        return "failed" if self.faults else "told" if self.heard else "matched"

    def __str__(self):
        heard = "".join(f"\nheard: {message}" for message in self.heard)
        return f"{sorted(self.faults)}\n{self.script}{heard}\n{text(self.script, ported=True)}"


class Judge:
    """Two ranks for DDP, and two for ports."""

    def __init__(self):
        self._originals, self._ports = Pool(2), Pool(2)

    def close(self):
        self._originals.close()
        self._ports.close()

    def judge(self, script, edit=lambda port: port):
        try:
            port = self._ports.run(play, edit(text(script, ported=True)), limit_s=LIMIT_S)
        except AssertionError as failure:
            return Verdict(script, set(), [], {str(failure)})
        heard = list(dict.fromkeys(message for rank in port for message in [*rank.warnings, rank.error] if message))
        if heard:  # Some warnings are given once a process, and an error may leave anything behind.
            self._ports.close()
        original = self._originals.run(play, text(script, ported=False), [rank.draws for rank in port], limit_s=LIMIT_S)
        assert not any(rank.error for rank in original), f"{script} fails under DDP: {original[0].error}"
        assert _equal(*(rank.parameters for rank in original)), f"{script} is wrong under DDP"
        differences = {"raised"} if any(rank.error for rank in port) else set(_differences(original, port))
        own = [message for message in heard if not any(message in rank.warnings for rank in original)]
        return Verdict(script, differences, own, _faults(script, differences, own))

    def shrink(self, verdict):
        """The verdict on the plainest script that still has one of these faults."""
        for script in simpler(verdict.script):
            if (plainer := self.judge(script)).faults & verdict.faults:
                return self.shrink(plainer)
        return verdict


def _faults(script, differences, heard):
    """Each message must name a cause that the script has, and each difference must have such a message."""
    causes = [] if script.follows_the_manual else [cause for cause in CAUSES if cause.is_in(script)]
    faults, unexplained = set(), set(differences)
    for message in heard:
        named = [cause for cause in causes if re.search(cause.words, message)]
        explained = {difference for cause in named for difference in cause.explains} & differences
        if not explained and not any(cause.may_be_harmless for cause in named):
            faults.add(f"false message: {re.sub(r'[0-9]+', 'N', message)[:60]}")
        unexplained -= explained
    return faults | {f"silent: {difference}" for difference in unexplained}


def _differences(original, port):
    if not _equal(*(rank.parameters for rank in port)):
        yield "replicas"
    for theirs, ours in zip(original, port, strict=True):
        if not _close(theirs.parameters, ours.parameters):
            yield "weights"
        yield from (name for name in theirs.sights if not _close(theirs.sights[name], ours.sights[name]))
    for name in MUST_BE_EQUAL:
        if all(_alike(original, name)) and not all(_alike(port, name)):
            yield name
    for name in MUST_DIFFER:
        if not any(_alike(original, name)) and any(_alike(port, name)):
            yield name
    for name in MUST_BE_NEW:
        if _repeats(port, name) and not _repeats(original, name):
            yield f"repeated {name}"


def _alike(ranks, name):
    """For each draw of this name, whether the ranks got the same."""
    return [_equal(*pair) for pair in zip(*(rank.draws[name] for rank in ranks), strict=True)]


def _repeats(ranks, name):
    return any(len({str(draw.tolist()) for draw in rank.draws[name]}) < len(rank.draws[name]) for rank in ranks)


def _equal(first, second):
    return _close(first, second, rtol=0, atol=0)


def _close(first, second, rtol=1e-4, atol=1e-5):
    try:
        torch.testing.assert_close(first, second, rtol=rtol, atol=atol)
    except AssertionError:
        return False
    return True
