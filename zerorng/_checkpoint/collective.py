"""Calls that all ranks make together: if one fails, all raise the same error, and can go on training."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zerorng._checkpoint import disk
from zerorng._checkpoint.errors import CheckpointError, MissingCheckpointError
from zerorng._engine.registry import catch_up
from zerorng._messages import name_ranks
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.registry import world_channel
from zerorng.optim import _access


class CollectiveCall:
    """One call that every rank is in, such as a save. `outcome` ends every error: what has become of the data."""

    def __init__(self, channel: Channel, name: str, outcome: str) -> None:
        self.channel, self.name, self.outcome = channel, name, outcome
        self.rank, self.size = channel.group_rank, channel.size

    @staticmethod
    def enter(name: str, outcome: str) -> CollectiveCall:
        """The call, once the ranks that are behind have finished their gradient exchange."""
        channel = world_channel(_access.shortest_timeout_s())
        catch_up(name)
        return CollectiveCall(channel, name, outcome)

    def run(self, work: Callable[[], Any], merge: Callable[[list[Any]], Any] = lambda _: None) -> Any:
        """Run `work` on every rank, then `merge` of the results on rank 0, and give all what that returns."""
        cause: Exception | None = None

        def attempt(function: Callable[[], Any]) -> dict[str, Any]:
            nonlocal cause
            try:
                return {"value": function()}
            except Exception as error:
                cause = error
                text = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
                return {"error": text.rstrip(".") + ".", "missing": isinstance(error, MissingCheckpointError)}

        def at_root(results: list[dict[str, Any]]) -> dict[str, Any]:
            failed = [rank for rank, result in enumerate(results) if "error" in result]
            if not failed:
                return attempt(lambda: merge([result["value"] for result in results]))
            first = results[failed[0]]
            if len(failed) == self.size:
                return first
            alike = name_ranks([rank for rank in failed if results[rank] == first])
            if first["missing"]:
                return {"error": f"On {alike}: {first['error']} {NOT_SHARED}", "missing": False}
            return {"error": f"On {alike}: {first['error']}", "missing": False}

        with self.channel.abort_on_error(self.name):  # Only Ctrl-C and the like get through.
            result = attempt(work)
        reply = self.channel.reduce(result, at_root, self.name)
        if "error" in reply:
            kind = MissingCheckpointError if reply["missing"] else CheckpointError
            raise kind(f"{self.name} failed. {reply['error']} {self.outcome}".rstrip()) from cause
        return reply["value"]

    def ask_root(self, look: Callable[[], Any]) -> Any:
        """Give all ranks what rank 0 sees on the disk. It looks again after an outage."""
        return self.run(lambda: None, lambda _: disk.patiently(look))


NOT_SHARED = "Other ranks see it, so the hosts do not share a file system there. Use a path on one that they share."


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in os.fsdecode(path):
        raise CheckpointError(f"{path!r} is not a path. Give a folder on a file system that all hosts have mounted.")
    given = Path(os.fsdecode(path))
    # The first release made a folder named "~", and a run that is in one goes on there.
    return given if os.path.isdir(given.parts[0] if given.parts else given) else Path(os.path.expanduser(given))


def require_equal(values: list[Any], what: str) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise CheckpointError(f"Ranks gave different {what}: {values[0]} on rank 0, and {value} on rank {rank}.")
