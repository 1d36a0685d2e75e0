"""One rank's whole random state, as plain values that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from zerorng._compat import cpu_generator
from zerorng._messages import warn
from zerorng.rng import _generators
from zerorng.rng._keys import check_count, check_seed
from zerorng.rng._streams import BUILT_IN, COORDINATES, Frame, Masks, Moment, Place, Stream
from zerorng.rng._tracker import Level, Run, tracker

FORMAT = 1


class _Parsed(NamedTuple):
    python: tuple[Any, ...]
    numpy: dict[str, Any]
    cpu: torch.Tensor
    accelerator: tuple[str, torch.Tensor | int] | None
    run: Run | None
    streams: dict[str, Stream]


def local_state() -> dict[str, Any]:
    """This rank's generators and tracker. Nothing is drawn or changed."""
    version, words, gauss = random.getstate()
    state, device = _generators.get_torch_state(), _generators.accelerator()
    return {
        "format": FORMAT,
        "python": {"version": version, "words": _tensor(words), "gauss": gauss},
        "numpy": _from_numpy(np.random.get_state(legacy=False)),
        "torch": state.cpu,
        "accelerator": None if device is None else {"type": device.kind, "state": state.device},
        "tracker": None if tracker.run is None else _describe_run(tracker.run),
    }


def check_local_state(state: Any) -> None:
    """Raise ValueError if `state` is damaged. Nothing is changed."""
    _parse(state)


def load_local_state(state: Any) -> None:
    """Continue exactly where `local_state` was called, or warn of what can't be."""
    training = _training()
    if (problem := restore(state)) is not None:
        warn(problem)
    if training and tracker.seeded_run().building:
        # It was saved before its optimizer was built. Here that has happened, and won't again.
        tracker.finish_building()
        tracker.move_on(carried=tracker.seeded_run().latest)


def _training() -> bool:
    return tracker.run is not None and not tracker.run.building


def restore(state: Any) -> str | None:
    """Load `state`, and return a notice if the accelerator's generator was left out."""
    parsed = _parse(state)
    device_state, problem = _usable_device_state(parsed.accelerator)
    torch_state = _generators.TorchState(parsed.cpu, device_state)
    if parsed.run is None:
        _generators.set_torch_state(torch_state)
    else:
        _adopt(parsed.run, parsed.streams)
        frame = parsed.run.latest
        tracker.rekey(frame)  # for an accelerator whose state is left out
        tracker.install(frame, torch_state)
    random.setstate(parsed.python)
    np.random.set_state(parsed.numpy)
    return problem


def load_resharded_state(state: Any) -> None:
    """Continue from rank 0's `local_state` on another layout: every generator is derived from its seed and clock.

    A state saved with no seed has neither, so the generators are left as they are.
    """
    parsed = _parse(state)
    if (run := parsed.run) is None:
        return
    training = _training()
    run.place, run.placed = tracker.own_place()
    _adopt(run, parsed.streams)
    outside = tracker.leave_loop()
    if training and run.building:
        tracker.finish_building()
    if run.building and run.latest.moment.building:
        tracker.rekey(run.latest._replace(place=run.place))
    else:
        tracker.move_on(carried=outside)
    tracker.key_python_and_numpy(per_replica=not run.building)


def _adopt(run: Run, streams: dict[str, Stream]) -> None:
    tracker.run, tracker.streams = run, tracker.streams | streams
    tracker.frames.forget_manual_seeds()


def _usable_device_state(saved: tuple[str, torch.Tensor | int] | None) -> tuple[torch.Tensor | int | None, str | None]:
    device = _generators.accelerator()
    if saved is None:
        if device is None:
            return None, None
        why = f"The random state has no accelerator state, so this process's {device.kind} generator was not restored."
    elif device is None or device.kind != saved[0]:
        why = f"The random state's {saved[0]} generator was not restored: this process has no {saved[0]} device."
    elif isinstance(saved[1], torch.Tensor) and saved[1].numel() != device.state_bytes():
        why = (
            f"The random state's {device.kind} generator was not restored: it has {saved[1].numel()} bytes, "
            f"and this version of torch needs {device.state_bytes()}."
        )
    else:
        return saved[1], None
    return None, f"{why} Python's, NumPy's and the CPU's were. Draws on the device will differ from the saved run's."


def describe_streams() -> dict[str, Any]:
    """The streams that were added or overwritten."""
    return {
        name: {"varies_over": list(stream.varies_over), "clocked": int(stream.clocked), "seed": stream.seed}
        for name, stream in tracker.streams.items()
        if stream != BUILT_IN.get(name)
    }


def parse_streams(described: Mapping[str, Any]) -> dict[str, Stream]:
    streams = {}
    for name, fields in described.items():
        if not set(fields["varies_over"]) <= set(COORDINATES):
            raise ValueError(f"the stream {name!r} varies over {fields['varies_over']!r}")
        seed = None if fields["seed"] is None else check_seed(fields["seed"])
        streams[_text(name)] = Stream(tuple(fields["varies_over"]), bool(fields["clocked"]), seed)
    return streams


def describe_masks(masks: Masks | None) -> dict[str, Any] | None:
    return None if masks is None else masks._asdict()


def parse_masks(described: Mapping[str, Any] | None) -> Masks | None:
    return None if described is None else Masks(_text(described["key"]), check_count("made", described["made"]))


def _describe_run(run: Run) -> dict[str, Any]:
    frame = tracker.frame(bind=False)
    before_loop = run.before_loop and {"base": run.before_loop[0][0].name, "counts": dict(run.before_loop[1].counts)}
    return {
        "seed": run.seed,
        "clock": run.clock,
        "coordinates": run.place._asdict(),
        "base": run.levels[0].name,
        "before_loop": before_loop,
        "building": int(run.building),
        "streams": describe_streams(),
        "frame": {
            "clock": frame.moment.clock,
            "microbatch": frame.moment.microbatch,
            "building": int(frame.moment.building),
            "stream": frame.stream,
            "scope": frame.scope,
            "counts": dict(frame.counts),
            "pinned": dict(frame.pinned),
            "masks": describe_masks(frame.masks),
        },
    }


def _parse_run(saved: Mapping[str, Any], streams: Mapping[str, Stream]) -> Run:
    def known(name: str) -> str:
        if name not in BUILT_IN and name not in streams:
            raise ValueError(f"the stream {name!r} is unknown")
        return name

    def counts(of: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
        return tuple(sorted((_text(name), check_count("count", count)) for name, count in of["counts"].items()))

    seed, clock, at = check_seed(saved["seed"]), check_count("clock", saved["clock"]), saved["frame"]
    place = Place(*(check_count(name, saved["coordinates"][name]) for name in Place._fields))
    microbatch = None if at["microbatch"] is None else check_count("microbatch", at["microbatch"])
    moment = Moment(seed, check_count("clock", at["clock"]), microbatch, bool(at["building"]))
    pinned = tuple(sorted((_text(name), _text(key)) for name, key in at["pinned"].items()))
    frame = Frame(moment, place, known(at["stream"]), _text(at["scope"]), counts(at), pinned)
    frame = frame._replace(masks=parse_masks(at.get("masks")))  # optional in format 1
    run = Run(seed, clock, place, [Level(known(saved["base"]))], frame, building=bool(saved["building"]), loaded=True)
    if (outside := saved["before_loop"]) is not None:
        run.before_loop = [Level(known(outside["base"]))], frame._replace(counts=counts(outside))
    return run


def _parse(state: Any) -> _Parsed:
    """Try every part on a scratch generator, so that loading can't fail halfway."""
    part = "format"
    try:
        if state["format"] != FORMAT:
            raise ValueError(f"it is {state['format']!r}, and this version of zerorng reads {FORMAT}")
        part = "python"
        gauss = None if state[part]["gauss"] is None else float(state[part]["gauss"])
        python = (state[part]["version"], tuple(state[part]["words"].tolist()), gauss)
        random.Random(0).setstate(python)
        part = "numpy"
        numpy = _to_numpy(state[part])
        np.random.RandomState(_generators.numpy_generator_class()(0)).set_state(numpy)
        if numpy["bit_generator"] == "MT19937" and not 0 <= numpy["state"]["pos"] <= 624:
            raise ValueError(f"its position is {numpy['state']['pos']}")  # NumPy would read out of bounds
        part = "torch"
        cpu = _bytes(state[part])
        if cpu.numel() != cpu_generator.CPU_STATE_BYTES:
            raise ValueError(f"it has {cpu.numel()} bytes, not {cpu_generator.CPU_STATE_BYTES}")
        torch.Generator().set_state(cpu)
        part = "accelerator"
        accelerator: tuple[str, torch.Tensor | int] | None = None
        if state.get(part) is not None:
            held = state[part]["state"]
            accelerator = (_text(state[part]["type"]), check_seed(held) if isinstance(held, int) else _bytes(held))
        part = "tracker"
        streams = {} if state[part] is None else parse_streams(state[part]["streams"])
        run = None if state[part] is None else _parse_run(state[part], streams)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"The saved random state is damaged in its {part!r} part ({why}). Nothing was loaded. "
            "Use another checkpoint, or leave the random state out."
        ) from error
    return _Parsed(python, numpy, cpu, accelerator, run, streams)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    return value


def _bytes(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.dtype != torch.uint8 or value.dim() != 1:
        raise TypeError("it is not a tensor of bytes")
    # torch.load(map_location=...) may have moved it, and set_state ignores a view's offset.
    return value.cpu().clone(memory_format=torch.contiguous_format)


def _tensor(words: Any) -> torch.Tensor:
    return torch.from_numpy(np.asarray(words).astype(np.int64))


def _from_numpy(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _from_numpy(item) for name, item in value.items()}
    return _tensor(value) if isinstance(value, np.ndarray) else value


def _to_numpy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _to_numpy(item) for name, item in value.items()}
    return value.cpu().numpy().astype(np.uint64) if isinstance(value, torch.Tensor) else value
