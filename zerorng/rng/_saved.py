"""One rank's whole random state, as plain values that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from zerorng._compat import cpu_generator
from zerorng._messages import warn
from zerorng.rng import _forward, _generators
from zerorng.rng._given import given
from zerorng.rng._habits import habits
from zerorng.rng._keys import check_count, check_seed
from zerorng.rng._run import OpenStream, Run, check_draws
from zerorng.rng._streams import BUILT_IN, COORDINATES, Coordinates, Interval, MaskCounter, Stream, TrackerState
from zerorng.rng._tracker import tracker

FORMAT = 1


class _Parsed(NamedTuple):
    """A saved random state whose every part has been checked, so that loading it can't fail."""

    host: _generators.HostState
    cpu: torch.Tensor
    accelerator: tuple[str, torch.Tensor | int] | None
    run: Run | None
    streams: dict[str, Stream]


def local_state() -> dict[str, Any]:
    """This rank's generators and tracker. Nothing is drawn or changed."""
    state, device = _generators.get_torch_state(), _generators.accelerator()
    return {
        "format": FORMAT,
        **_describe_host(_generators.get_host_state()),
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
        tracker.start_interval(carried=tracker.seeded_run().latest)


def _training() -> bool:
    return tracker.run is not None and not tracker.run.building


def restore(state: Any) -> str | None:
    """Load `state`, and return a notice if some generator was left out."""
    parsed = _parse(state)
    if (conflict := _draws_conflict(parsed.run)) is not None:
        load_resharded_state(state)
        return conflict
    device_state, problem = _usable_device_state(parsed.accelerator)
    torch_state = _generators.TorchState(parsed.cpu, device_state)
    if parsed.run is None:
        _generators.set_torch_state(torch_state)
    else:
        _adopt(parsed.run, parsed.streams)
        current = parsed.run.latest
        tracker.rekey(current)  # for an accelerator whose state is left out
        tracker.install(current, torch_state)
    _generators.set_host_state(parsed.host)
    if (run := tracker.run) is not None:
        run.mark_host(run.set_aside or parsed.host, is_seeded=run.is_host_seeded and run.draws is None)
    if parsed.run is not None and parsed.run.building and parsed.run.draws == "different":
        tracker.restart_generators()
    return problem


def _draws_conflict(saved: Run | None) -> str | None:
    """A notice if the saved generators would break what this script declared of them."""
    then, now = saved and saved.draws, tracker.run and tracker.run.draws
    if tracker.run is None or (then == "same") == (now == "same"):
        return None
    outcome = "are left as they are" if saved is None else "are derived afresh from the saved seed and clock"
    return (
        f"The random state was saved with draws={then!r}, and this run has draws={now!r}. So the generators {outcome}, "
        "and only draws inside zerorng.microbatches() can be the saved run's. For an exact resume, keep the same draws."
    )


def saved_seed(state: Any) -> int | None:
    """The seed of a state that has been checked."""
    return None if state["tracker"] is None else state["tracker"]["seed"]


def has_common_generators(state: Any) -> bool:
    """Whether one rank's saved host generators serve every replica, on any layout."""
    return _is_common(_parse(state).run)


def _is_common(saved: Run | None) -> bool:
    return saved is not None and not saved.building and saved.latest.passes is not None and not _draws_conflict(saved)


def load_resharded_state(state: Any) -> None:
    """Continue from rank 0's `local_state` on another layout: a replica's generators follow from its seed and clock.

    A state saved with no seed has neither, so the generators are left as they are.
    """
    parsed = _parse(state)
    if (run := parsed.run) is None:
        return
    training, is_common, saved = _training(), _is_common(run), run.latest
    coords, is_known = tracker.own_coords()
    run.place(coords, is_known=is_known)
    _adopt(run, parsed.streams)
    if training and run.building:
        run.finish_building()
    tracker.restart_generators()
    if is_common:
        tracker.install(saved._replace(coords=coords), _generators.TorchState(parsed.cpu, None))
        _generators.set_host_state(parsed.host)


def _adopt(run: Run, streams: dict[str, Stream]) -> None:
    """`draws` describes the script, so the one in force outlasts a load."""
    if tracker.run is not None:
        run.declare(tracker.run.draws)
    tracker.adopt(run, streams)
    given.note_loaded(run.seed)
    habits.generators_replaced()
    if run.draws == "same":
        _forward.start_watching()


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


def describe_masks(masks: MaskCounter | None) -> dict[str, Any] | None:
    return None if masks is None else masks._asdict()


def parse_masks(described: Mapping[str, Any] | None) -> MaskCounter | None:
    return None if described is None else MaskCounter(_text(described["key"]), check_count("made", described["made"]))


def _describe_host(state: _generators.HostState) -> dict[str, Any]:
    version, words, gauss = state.python
    return {"python": {"version": version, "words": _tensor(words), "gauss": gauss}, "numpy": _from_numpy(state.numpy)}


def _parse_python(saved: Mapping[str, Any]) -> tuple[Any, ...]:
    gauss = None if saved["gauss"] is None else float(saved["gauss"])
    state = (saved["version"], tuple(saved["words"].tolist()), gauss)
    random.Random(0).setstate(state)
    return state


def _parse_numpy(saved: Mapping[str, Any]) -> dict[str, Any]:
    state = _to_numpy(saved)
    np.random.RandomState(_generators.numpy_generator_class()(0)).set_state(state)
    if state["bit_generator"] == "MT19937" and not 0 <= state["state"]["pos"] <= 624:
        raise ValueError(f"its position is {state['state']['pos']}")  # NumPy would read out of bounds
    return state


def _describe_run(run: Run) -> dict[str, Any]:
    current = tracker.state(bind=False)
    before_loop = run.before_loop and {"base": run.before_loop[0][0].name, "counts": dict(run.before_loop[1].counts)}
    return {
        "seed": run.seed,
        "clock": run.clock,
        "coordinates": run.coords._asdict(),
        "base": run.open_streams[0].name,
        "before_loop": before_loop,
        "building": int(run.building),
        "streams": describe_streams(),
        **_present(host_seeded=1 if tracker.is_host_seeded() else None),
        **_present(draws=run.draws, threads=run.threads, set_aside=run.set_aside and _describe_host(run.set_aside)),
        "frame": {  # Format 1's name for the tracker's state.
            "clock": current.interval.clock,
            "microbatch": current.interval.microbatch,
            "building": int(current.interval.building),
            "stream": current.stream,
            "scope": current.scope,
            "counts": dict(current.counts),
            "pinned": dict(current.pinned),
            "masks": describe_masks(current.masks),
            **_present(passes=current.passes),
        },
    } | ({"data": run.data_courses} if run.data_courses else {})


def _present(**optional: Any) -> dict[str, Any]:
    return {name: value for name, value in optional.items() if value is not None}


def _parse_run(saved: Mapping[str, Any], streams: Mapping[str, Stream]) -> Run:
    def known(name: str) -> str:
        if name not in BUILT_IN and name not in streams:
            raise ValueError(f"the stream {name!r} is unknown")
        return name

    def counts(of: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
        return tuple(sorted((_text(name), check_count("count", count)) for name, count in of["counts"].items()))

    seed, clock, at = check_seed(saved["seed"]), check_count("clock", saved["clock"]), saved["frame"]
    coords = Coordinates(*(check_count(name, saved["coordinates"][name]) for name in Coordinates._fields))
    microbatch = None if at["microbatch"] is None else check_count("microbatch", at["microbatch"])
    interval = Interval(seed, check_count("clock", at["clock"]), microbatch, bool(at["building"]))
    pinned = tuple(sorted((_text(name), _text(key)) for name, key in at["pinned"].items()))
    current = TrackerState(interval, coords, known(at["stream"]), _text(at["scope"]), counts(at), pinned)
    # What is read with `get` is optional in format 1.
    passes = None if at.get("passes") is None else check_count("passes", at["passes"])
    current = current._replace(masks=parse_masks(at.get("masks")), passes=passes)
    base = OpenStream(known(saved["base"]))
    before_loop = None
    if (outside := saved["before_loop"]) is not None:
        before_loop = [OpenStream(known(outside["base"]))], current._replace(counts=counts(outside))
    run = Run(seed, clock, coords, [base], current, bool(saved["building"]), loaded=True, before_loop=before_loop)
    if "data" in saved:  # optional in format 1
        run.note_data_courses(_text(saved["data"]), loaded=True)
    check_draws(saved.get("draws"))
    run.declare(saved.get("draws"))
    if (threads := saved.get("threads")) is not None:
        run.note_threads(check_count("threads", threads, 1))
    run.mark_host(None, is_seeded=bool(saved.get("host_seeded")))
    if (aside := saved.get("set_aside")) is not None:
        run.keep_aside(_generators.HostState(_parse_python(aside["python"]), _parse_numpy(aside["numpy"])))
    return run


def _parse(state: Any) -> _Parsed:
    """Try every part on a scratch generator, so that loading can't fail halfway."""
    part = "format"
    try:
        if state["format"] != FORMAT:
            raise ValueError(f"it is {state['format']!r}, and this version of zerorng reads {FORMAT}")
        part = "python"
        python = _parse_python(state[part])
        part = "numpy"
        host = _generators.HostState(python, _parse_numpy(state[part]))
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
    return _Parsed(host, cpu, accelerator, run, streams)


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
    return torch.from_numpy(np.asarray(words, np.uint64).astype(np.int64))


def _from_numpy(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _from_numpy(item) for name, item in value.items()}
    return _tensor(value) if isinstance(value, list) else value


def _to_numpy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _to_numpy(item) for name, item in value.items()}
    return value.cpu().numpy().astype(np.uint64) if isinstance(value, torch.Tensor) else value
