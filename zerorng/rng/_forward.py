"""With `draws="same"`: each replica's own numbers inside a forward pass, and the common ones again after it.

Whether a module's call forks, and on which key, follows from the CPU generator's state alone. Activation checkpointing
restores that state, so a recomputation decides as its forward pass did, inside the model or around it.

The accelerator's generator is each replica's own throughout, and is not touched here. Nor are Python's and NumPy's: a
program may seed them to repeat a module's draws, and a prefetch thread may shuffle with them during a pass.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from zerorng._compat import cpu_generator, dispatch
from zerorng._compat.autograd import in_backward
from zerorng._compat.compiler import never_compile
from zerorng._compat.forward_passes import has_lazy_parameters, unobserved, watch
from zerorng.rng import _generators
from zerorng.rng._keys import derive
from zerorng.rng._streams import MaskCounter, TrackerState
from zerorng.rng._tracker import tracker


def start_watching() -> None:
    watch.start(_enter)
    never_compile(_ForwardPass.leave)


def stop_watching() -> None:
    watch.stop(_enter)


def _enter(module: torch.nn.Module | None) -> Callable[[], None] | None:
    named = tracker.tokens.named()
    if named is not None and named.passes is None:  # inside a pass, a fork or a micro-batch already
        return None
    if not _is_training_thread() or dispatch.is_traced():
        return None
    outer = tracker.state_for_forward_pass()
    if outer is None or outer.passes is None:
        return None
    if outer.interval.building and module is not None and has_lazy_parameters(module):
        return None
    with unobserved():
        return _ForwardPass(outer).leave


def _is_training_thread() -> bool:
    """Another thread's module, such as a transform, must not swap the generators under this one's checkpoints."""
    if tracker.run is None or torch.utils.data.get_worker_info() is not None:
        return False
    if threading.get_ident() == tracker.run.thread:
        return True
    return in_backward() and threading.current_thread().name.startswith("Dummy-")  # autograd's, for an accelerator


class _ForwardPass:
    """One outermost forward pass. Making it puts torch's CPU generator on the replica's own key."""

    def __init__(self, outer: TrackerState) -> None:
        self._run = run = tracker.seeded_run()
        self._outer, self._outer_cpu = outer, torch.default_generator.get_state()
        self._latest, self._rekeyings = run.latest, run.rekeyings
        # The user's own seed has no key, so the generator's position stands for it.
        start = cpu_generator.digest(self._outer_cpu) if outer.masks is None else outer.masks.key
        key = derive("forward", tracker.replica_key(outer, start), outer.passes)
        self._inner = outer._replace(stream="dropout", passes=None, masks=MaskCounter(key))
        self._inner_cpu = cpu_generator.cpu_state(key, 0)
        tracker.install(self._inner, _generators.TorchState(self._inner_cpu, None))
        run.count_open_passes(1)

    def leave(self) -> None:
        run = self._run
        run.count_open_passes(-1)
        if tracker.run is not run or run.rekeyings != self._rekeyings:  # a step, a loop or a load has keyed them anew
            return
        with unobserved():
            last, cpu = tracker.last_state(), torch.default_generator.get_state()
            has_drawn = last != self._inner or _position(cpu) != _position(self._inner_cpu)
            if has_drawn:
                self._count(last, cpu)
            else:  # It leaves no trace, so one rank may evaluate alone.
                tracker.put_back(self._outer_cpu, self._latest)

    def _count(self, last: TrackerState, cpu: torch.Tensor) -> None:
        """Go back to the common generator, with this pass and the forks inside it counted."""
        outer = self._outer
        if (last.interval, last.scope) == (outer.interval, outer.scope):
            outer = outer._replace(counts=last.counts, pinned=last.pinned)
        if not in_backward():
            self._run.note_positions({"dropout": f"{cpu_generator.digest(cpu)} {last.masks}"})
        tracker.install(outer._replace(passes=(outer.passes or 0) + 1), _generators.TorchState(self._outer_cpu, None))


def _position(cpu: torch.Tensor) -> bytes:
    return bytes(cpu_generator.position(cpu))
