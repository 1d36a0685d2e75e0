"""The entries that a rank has in `optimizer.state` for the parameters of which it holds no shard."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from zerorng._compat.tensors import without_subclass_functions
from zerorng._grads.params import ParamTable, ShardedParam
from zerorng._plan.masks import where
from zerorng.comm._control.channel import Channel
from zerorng.optim._scale import StepScale
from zerorng.optim._state_format import MASTER, Entries, StateFormat
from zerorng.optim._state_keys import StateKeys

_WHAT = "the outline of a parameter's first state"


class Outline(NamedTuple):
    """A parameter's state without its elements, in JSON's types."""

    step: float | None
    step_dtype: str | None  # None if the count is a Python number.
    dtypes: dict[str, str]  # of the tensors that have more than one value

    @classmethod
    def of(cls, format: StateFormat, param: ShardedParam, values: dict[str, Any]) -> "Outline":
        dtypes = {
            key: _name(value.dtype)
            for key, value in values.items()
            if isinstance(key, str) and isinstance(value, torch.Tensor) and (value.dim() or not param.shape)
            if key not in ("step", MASTER, *format.scalars)
        }
        if isinstance(step := values.get("step"), torch.Tensor) and step.numel() == 1:
            return cls(step.item(), _name(step.dtype), dtypes)
        return cls(step if isinstance(step, int | float) else None, None, dtypes)

    def entry(self, format: StateFormat, param: ShardedParam) -> dict[str, Any]:
        """The count, and an empty slice of each tensor."""
        entry: dict[str, Any] = {}
        if self.step is not None:
            dtype = self.step_dtype and getattr(torch, self.step_dtype)
            entry["step"] = torch.tensor(self.step, dtype=dtype, device="cpu") if dtype else self.step
        for key, name in self.dtypes.items():
            entry[key] = torch.empty(
                format.shape(param), dtype=getattr(torch, name), device=format.device_for(param.device)
            )
        return entry


class Outlines:
    """The keeper of those entries. Each has the step count and empty slices, so one loop suits all ranks.

    No updater sees them. A parameter's holder describes its state after the first step, and from then on the other
    ranks count for themselves: in one array, which reaches the entries at `catch_up`.
    """

    def __init__(self, format: StateFormat, keys: StateKeys, entries: Entries) -> None:
        self._format, self._keys, self._entries = format, keys, entries
        self._params: ParamTable = ()
        self._known: dict[int, Outline] = {}
        self._is_unheld, self._has_stepped = np.zeros(0, dtype=bool), np.zeros(0, dtype=bool)
        self._behind = np.zeros(0, dtype=np.int64)  # The steps that each entry's count lacks.
        self._unheard: deque[tuple[StepScale, npt.NDArray[np.bool_]]] = deque()  # counted, but maybe skipped

    def extend(self, new: ParamTable) -> None:
        self._params += new
        self._is_unheld = np.array([not param.holds_state for param in self._params], dtype=bool)
        self._has_stepped, self._behind = (np.pad(each, (0, len(new))) for each in (self._has_stepped, self._behind))

    def count(self, present: npt.NDArray[np.bool_], scale: StepScale, channel: Channel, *, at_once: bool) -> None:
        """Count a step of the `present` parameters, in the entries themselves if `at_once`. Collective."""
        first, own = present & ~self._has_stepped, present & self._is_unheld
        adds_state = first.any() or (at_once and any(map(self._lacks_entry, where(own))))
        if adds_state and scale.resolve().culprit:  # A skipped step makes none.
            return
        if own.any():
            self._behind += own
            self._unheard.append((scale, own))
        while self._unheard and self._unheard[0][0].is_ready():
            self._hear_next()
        if first.any():
            self._exchange(where(first), channel)
        if at_once:
            self._write_counts()

    def catch_up(self) -> None:
        """Wait for the outcome of every step so far, and bring the entries up to date."""
        while self._unheard:
            self._hear_next()
        self._write_counts()

    def forget_counts(self) -> None:
        self._unheard.clear()
        self._behind[:] = 0

    def _lacks_entry(self, index: int) -> bool:
        outline = self._known[index]
        return (outline.step is not None or bool(outline.dtypes)) and not self._entries.get(self._params[index].tensor)

    def _hear_next(self) -> None:
        scale, counted = self._unheard[0]
        if scale.resolve().culprit:
            self._behind -= counted
        self._unheard.popleft()

    def _exchange(self, indices: list[int], channel: Channel) -> None:
        own = []
        for param in map(self._params.__getitem__, indices):
            if param.leads and not param.partition.lengths().all():
                values = self._entries.get(param.tensor, {})
                made = {key: value for key, value in values.items() if self._keys.is_class_key(key)}
                own.append([param.index, Outline.of(self._format, param, made)])
        for index, fields in channel.reduce(own, lambda by_rank: [row for rows in by_rank for row in rows], _WHAT):
            param, outline = self._params[index], Outline(*fields)
            self._known[index], self._behind[index] = outline, 0
            self._keys.note_made(outline.dtypes)
            if not param.holds_state and (entry := outline.entry(self._format, param)):
                self._entries[param.tensor].update(entry)
        self._has_stepped[indices] = True

    @torch.inference_mode(False)
    def _write_counts(self) -> None:
        for index in np.flatnonzero(self._behind).tolist():
            param, outline, steps = self._params[index], self._known[index], int(self._behind[index])
            self._behind[index] = 0
            entry = self._entries.get(param.tensor, {})
            lacks_count = outline.step is not None and "step" not in entry
            if steps > 0 and (lacks_count or not all(_is_empty(entry.get(key)) for key in outline.dtypes)):
                # The program has cleared the state, or has assigned whole tensors, which only holders need.
                blank = outline._replace(step=0 if lacks_count else None).entry(self._format, param)
                entry = self._entries[param.tensor]
                entry.update(blank)
            if outline.step is not None and "step" in entry:
                if isinstance(count := entry["step"], torch.Tensor):
                    count.data.add_(steps)  # Through `data`, or it would be taken for an edit of the program's.
                else:
                    entry["step"] += steps


def _is_empty(value: Any) -> bool:
    with without_subclass_functions():
        return isinstance(value, torch.Tensor) and not value.numel()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
