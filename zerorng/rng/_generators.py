"""The process's default generators: torch's on the CPU and the accelerator, Python's and NumPy's."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from zerorng._compat import cpu_generator
from zerorng.rng._keys import as_seed, derive
from zerorng.rng._tokens import is_token


class Accelerator:
    """The default generator of this rank's device. Nothing here starts a device that is not running yet."""

    def __init__(self, kind: str, module: Any) -> None:
        self.kind = kind
        self.index: int | None = None  # None: the current device
        self._module = module
        self._keyed: tuple[int, int] | None = None  # the CPU generator's initial seed then, and the seed given here

    def follow(self, device: torch.device) -> None:
        self.index = device.index if device.type == self.kind else None

    def can_tell_if_running(self) -> bool:
        return hasattr(self._module, "is_initialized")

    def is_running(self) -> bool:
        """Whether it has state to read. A forked DataLoader worker's has none."""
        return self._module.is_initialized() if self.can_tell_if_running() else True

    def seed(self, seed: int) -> None:
        if not self.is_running():
            self._module.manual_seed_all(seed)  # torch applies it when the device starts
        elif self.index is None or not hasattr(self._module, "device"):
            self._module.manual_seed(seed)
        else:
            with self._module.device(self.index):
                self._module.manual_seed(seed)
        self._keyed = (torch.initial_seed(), seed)

    def get_state(self) -> torch.Tensor | int:
        """Its state; or, before it runs, the seed that it will start from."""
        if self.is_running():
            return self._module.get_rng_state(*self._device())
        initial_seed = torch.initial_seed()
        if self._keyed is not None:
            then, seed = self._keyed
            # A mask changes the token, and no seed.
            if then == initial_seed or (is_token(then) and is_token(initial_seed)):
                return seed
        return initial_seed  # torch.manual_seed came later, and gave every device this seed

    def set_state(self, state: torch.Tensor | int) -> None:
        if isinstance(state, int):
            self.seed(state)
        else:
            self._module.set_rng_state(state, *self._device())

    def state_bytes(self) -> int:
        """The size of its state. This starts the device."""
        return self._module.get_rng_state(*self._device()).numel()

    def _device(self) -> tuple[torch.device, ...]:
        return () if self.index is None else (torch.device(self.kind, self.index),)


@functools.cache
def _built_in_accelerator() -> Accelerator | None:
    # Not check_available=True, which can start the driver and so break a later fork of the process.
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    module = torch.get_device_module(device)
    return Accelerator(device.type, module) if module.device_count() else None


def accelerator() -> Accelerator | None:
    """This process's accelerator, if it has one."""
    found = _built_in_accelerator()
    if found is not None and not found.can_tell_if_running() and torch.utils.data.get_worker_info():
        return None  # a device that can't say whether it runs must not be touched from a worker process
    return found


def use_device(device: torch.device) -> None:
    """Follow this device's generator, and not the current device's."""
    if (found := accelerator()) is not None:
        found.follow(device)


class TorchState(NamedTuple):
    """The states of torch's default generators. `device` is a seed until the device runs, and None without one."""

    cpu: torch.Tensor
    device: torch.Tensor | int | None


def get_torch_state() -> TorchState:
    device = accelerator()
    return TorchState(torch.default_generator.get_state(), None if device is None else device.get_state())


def set_torch_state(state: TorchState, initial_seed: int | None = None) -> None:
    cpu = state.cpu if initial_seed is None else cpu_generator.with_initial_seed(state.cpu, initial_seed)
    torch.default_generator.set_state(cpu)
    if state.device is not None and (device := accelerator()) is not None:
        device.set_state(state.device)


def moved_since(state: TorchState, *, loaders: int) -> tuple[bool, bool]:
    """Whether the CPU's and the device's generators have drawn. The seeds of a few `loaders`' iterators don't count."""
    (cpu, device), then = get_torch_state(), state.device
    on_device = isinstance(then, torch.Tensor) and isinstance(device, torch.Tensor) and not torch.equal(then, device)
    return not cpu_generator.is_past_loader_seeds(state.cpu, cpu, loaders), on_device


def key_torch(key: str, initial_seed: int, device_key: str) -> None:
    """Start torch's generators on their keys. The CPU's is always keyed: checkpointing relies on it."""
    torch.default_generator.set_state(cpu_generator.cpu_state(key, initial_seed))
    if (device := accelerator()) is not None:
        device.seed(as_seed(device_key))


def torch_digest() -> str:
    """A digest of where torch's generators stand. Device generators live on the host, so nothing synchronises."""
    digest = hashlib.sha256(cpu_generator.position(torch.default_generator.get_state()))
    if (device := accelerator()) is not None and device.is_running():
        state = device.get_state()
        digest.update(str(state).encode() if isinstance(state, int) else state.numpy().data)
    return digest.hexdigest()[:16]


def key_python_and_numpy(key: str) -> None:
    """Both are Mersenne Twisters seeded the same way, so one key for both would make their draws equal."""
    random.seed(int(derive(key, "python"), 16))
    words = np.frombuffer(bytes.fromhex(derive(key, "numpy")), "<u4")
    if (kind := numpy_generator_class()) is np.random.MT19937:
        np.random.seed(words)
    else:
        np.random.set_state(kind(words).state)


def numpy_generator_class() -> Any:
    """The bit generator behind `np.random`'s functions: MT19937, unless the user chose another."""
    return type(np.random.get_bit_generator())  # type: ignore[attr-defined]


class HostState(NamedTuple):
    """The states of Python's and NumPy's global generators, as values that can be compared."""

    python: tuple[Any, ...]
    numpy: dict[str, Any]


def get_host_state() -> HostState:
    return HostState(random.getstate(), _with_lists(np.random.get_state(legacy=False)))


def _with_lists(value: Any) -> Any:
    """NumPy also sets a state many times faster from a list than from an array."""
    if isinstance(value, dict):
        return {name: _with_lists(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def set_host_state(state: HostState) -> None:
    random.setstate(state.python)
    np.random.set_state(state.numpy)


def host_state_of(key: str) -> HostState:
    """Where `key_python_and_numpy` starts them."""
    with preserved():
        key_python_and_numpy(key)
        return get_host_state()


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Put every default generator back on exit."""
    host_state, torch_state = get_host_state(), get_torch_state()
    try:
        yield
    finally:
        set_host_state(host_state)
        set_torch_state(torch_state)
