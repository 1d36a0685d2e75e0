"""Updates by zerorng's own kernels."""

import dataclasses
import hashlib
import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from zerorng import _ops
from zerorng._compat.tensors import without_subclass_functions
from zerorng._grads.params import FUSED_DTYPES, ShardedParam
from zerorng._ops import compact, fast_paths
from zerorng.optim._scale import StepScale
from zerorng.optim._state import Entries
from zerorng.optim._state_codes import stored
from zerorng.optim._updaters.base import Operands, Updater
from zerorng.optim._updaters.offload import Offload, OffloadedUpdate
from zerorng.rng import _hooks as rng_hooks

_Keys = list[tuple[str, ...] | None]  # Each group's moments; None if the rule does not cover its options.


class _Binding(NamedTuple):
    """The parameters that the kernel takes, and all that this was worked out from."""

    params: list[ShardedParam]
    keys: _Keys
    contents: list[object]  # of `optimizer.state`
    tensors: list[torch.Tensor]  # those of `contents` that the kernel works on
    addresses: list[int]  # of `tensors`, which `.data = ...` and `share_memory_()` change
    taken: _ops.Int64s
    group_of: list[int]  # for each of `taken`
    rest: list[ShardedParam]
    is_compact: bool

    def holds(self, entries: Entries) -> bool:
        """Whether the program has left the state's objects as they were, and where they were."""
        now = _contents(entries)
        is_same = len(now) == len(self.contents) and all(map(operator.is_, now, self.contents))
        return is_same and _addresses(self.tensors) == self.addresses


class FusedUpdater:
    """The updater for a class that has a rule in `_ops.rules`. What the rule does not cover goes to `fallback`.

    It works on the tensors in `optimizer.state`, which are torch's own, so a program may read or replace them. Its
    tables only point at those, and are bound again whenever the state has changed. A step that the device may yet skip
    is counted at once, and taken back when the host hears of it.
    """

    def __init__(
        self, rule: _ops.Rule, fallback: Updater, device: torch.device, offload: Offload | None = None
    ) -> None:
        self._rule, self._fallback, self._offload, self.format = rule, fallback, offload, fallback.format
        self._device = self.format.device_for(device)
        self._keeps_launches = fast_paths.LAUNCH_CACHE in fast_paths.enabled()
        self.reset()

    def reset(self, size: int = 0) -> None:
        self._moments = tuple(_ops.StateTable(size, self._device) for _ in range(self._rule.state_count))
        # Each state's "step" is a view of one array, which counts them all in one operation.
        self._steps = np.zeros(size, dtype=np.float32)
        self._step_views = list(torch.from_numpy(self._steps).unbind())
        self._step_addresses = _addresses(self._step_views)
        self._binding: _Binding | None = None
        # A prepared step: the counts after it, its scale, and what undoes it.
        self._counted: tuple[np.ndarray, StepScale, Callable[[], None]] | None = None
        self._launches = _ops.LaunchCache() if self._keeps_launches else None
        self._fallback.reset()

    def prepare(self, operands: Operands) -> _ops.Update | None:
        params, groups, weights, grads, state, scale, _ = operands
        if len(self._steps) != len(state.params):
            self.reset(len(state.params))
        rule, bound, self._counted = self._rule, self._binding, None
        keys = [rule.state_keys(group) if rule.covers(group) else None for group in groups]
        if bound is None or bound.params != params or bound.keys != keys or not bound.holds(state.entries):
            scale.resolve_earlier()
            if self._adds_state(operands, keys) and scale.resolve().culprit:  # A skipped step makes none.
                return None
            bound = self._binding = self._bind_all(operands, keys)
        if bound.rest and scale.resolve().culprit:
            return None
        steps, args = self._steps.copy(), scale.kernel_args()
        steps[bound.taken] += 1
        cases = list(zip(bound.group_of, steps[bound.taken].tolist(), strict=True))
        rows = {case: row for row, case in enumerate(dict.fromkeys(cases))}
        skips = range(args.unknown + 1 if isinstance(args, _ops.ScaleOnDevice) else 1)
        counts = [(groups[group], max(step - k, 1)) for k in skips for group, step in rows]
        coefficients = np.array([rule.coefficients(*each) for each in counts], dtype=np.float64)
        if bound.is_compact:
            coefficients[:, -1] = [(_seed_key() + step) % compact.KEY_LIMIT for _, step in counts]
        row_of = np.full(len(self._steps), -1, dtype=np.int64)
        row_of[bound.taken] = [rows[case] for case in cases]
        self._fallback.prepare(operands._replace(params=bound.rest))
        tables = _ops.UpdateTables(weights, grads, state.masters, self._moments)
        self._counted = steps, scale, partial(_take_back, self._steps, bound.taken)
        if (offload := self._offload) is None:
            return _ops.Update(rule, tables, coefficients, row_of, args, self._launches)
        tables = dataclasses.replace(tables, params=_ops.TensorTable(len(steps), self._device))
        on_host = {"threads": offload.threads, "offload": offload, "weights": weights}
        return OffloadedUpdate(rule, tables, coefficients, row_of, args, **on_host)  # type: ignore[arg-type]

    def commit(self) -> None:
        if self._counted is not None:
            self._steps[:], scale, take_back = self._counted
            scale.if_skipped(take_back)
            self._fallback.commit()

    def _counts_steps(self, param: ShardedParam) -> bool:
        """Whether its state has a "step". Compact state needs one, which keys its rounding."""
        return self._rule.counts_steps or param.state_bits != 32

    def _adds_state(self, operands: Operands, keys: _Keys) -> bool:
        """Whether any parameter lacks a moment, a count or a master."""
        entries, masters = operands.state.entries, operands.state.masters.tensors
        return any(
            (param.needs_master and masters[param.index] is None)
            or any(
                entries.get(param.tensor, {}).get(key) is None
                for key in (*(keys[param.group_index] or ()), *("step",) * self._counts_steps(param))
            )
            for param in operands.params
        )

    def _bind_all(self, operands: Operands, keys: _Keys) -> _Binding:
        entries, taken, rest, lacking = operands.state.entries, [], [], []
        for param in operands.params:
            if (own_keys := keys[param.group_index]) is None or param.dtype not in FUSED_DTYPES:
                rest.append(param)
                continue
            taken.append(param)
            if own_keys or self._counts_steps(param):
                lacking += self._bind(param, operands.state.entry_to_update(param), own_keys)
        operands.state.make_masters(taken, operands.weights)
        made = self.format.new_moments([(param, key) for param, key, _ in lacking])
        for (param, key, table), moment in zip(lacking, made, strict=True):
            entries[param.tensor][key] = moment
            table.put(param.index, stored(moment), param.start)
        tensors = [stored(entries[param.tensor][key]) for param in taken for key in keys[param.group_index] or ()]
        tensors += [self._step_views[param.index] for param in taken if self._counts_steps(param)]
        indices, group_of = np.array([p.index for p in taken], dtype=np.int64), [p.group_index for p in taken]
        found = _contents(entries), tensors, _addresses(tensors)
        return _Binding(operands.params, keys, *found, indices, group_of, rest, any(p.state_bits != 32 for p in taken))

    def _bind(self, param: ShardedParam, own: dict[str, Any], keys: tuple[str, ...]) -> list[Any]:
        """Point the tables at a parameter's state. Returns `(param, key, table)` for each moment that it lacks."""
        index, lacking = param.index, []
        is_begun = not keys or own.get(keys[0]) is not None
        if not self._rule.counts_steps and self._counts_steps(param) and (not is_begun or "step" not in own):
            own["step"] = int(is_begun and bool(keys))  # Such a rule tells its first step by the count.
        if not self._counts_steps(param):
            self._steps[index] = is_begun
        elif own.get("step") is not (view := self._step_views[index]) or view.data_ptr() != self._step_addresses[index]:
            view.data = view.clone()  # The program may have kept it, with the moments that it counted.
            self._steps[index] = float(own.get("step", 0))
            own["step"] = self._step_views[index] = torch.from_numpy(self._steps)[index]
        for key, table in zip(keys, self._moments, strict=False):
            if (tensor := own.get(key)) is None:
                lacking.append((param, key, table))
            elif (kept := stored(tensor)).data_ptr() != table.columns()[index, 0] or kept is not table.tensors[index]:
                moment = self.format.as_moment(param, key, tensor)
                table.put(index, stored(moment), param.start)
                if kept.data_ptr() != table[index].data_ptr():
                    own[key] = table[index] if stored(moment) is moment else moment
        return lacking


def _seed_key() -> int:
    seed, _ = rng_hooks.seed_and_clock() or (0, 0)
    return int.from_bytes(hashlib.blake2b(str(seed).encode(), digest_size=3).digest(), "little")


def _take_back(steps: np.ndarray, taken: _ops.Int64s) -> None:
    steps[taken] = np.maximum(steps[taken] - 1, 0)


def _contents(state: Entries) -> list[object]:
    """Every key and value in the state, at both levels."""
    flatten = itertools.chain.from_iterable
    owns = [own for own in state.values() if isinstance(own, dict)]  # torch lets a program keep other values there.
    return [*state, *owns, *flatten(owns), *flatten(map(operator.methodcaller("values"), owns))]


def _addresses(tensors: list[torch.Tensor]) -> list[int]:
    with without_subclass_functions():
        return list(map(torch.Tensor.data_ptr, tensors))
