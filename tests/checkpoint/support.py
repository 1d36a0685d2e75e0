"""A small run whose every bit follows from its seed, and ways to compare and damage what it saves."""

import collections
import contextlib
import copy
import json
import warnings
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import zerorng
from zerorng._checkpoint import content, manifest


def build(dtype=torch.float32, seed=5, optimizer_class="AdamW", **options):
    """Prime sizes, with a first matrix that is large enough for three ranks to share."""
    zerorng.init(seed=seed, device="cpu")
    model = torch.nn.Sequential(
        torch.nn.Linear(131, 101), torch.nn.Tanh(), torch.nn.Dropout(0.25), torch.nn.Linear(101, 7)
    ).to(dtype)
    optimizer = getattr(zerorng.optim, optimizer_class)(model.parameters(), lr=0.01, max_grad_norm=0.5, **options)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def train(run, steps):
    for _ in range(steps):
        for _ in zerorng.microbatches(6):
            run["model"](torch.randn(3, 131).to(run["model"][0].weight.dtype)).float().square().mean().backward()
        run["optimizer"].step()
        run["optimizer"].zero_grad()
        run["scheduler"].step()


def snapshot(run):
    return copy.deepcopy({name: value.state_dict() for name, value in run.items()})


def same(a, b):
    """Equal in type and in every bit."""
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        bits = (t.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format) for t in (a, b))
        return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*(t.view(torch.uint8) for t in bits))
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return repr(a) == repr(b) or (isinstance(a, set | frozenset) and a == b)


def load_noting(path, **objects):
    """The plain values, and the notices."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = zerorng.load(path, **objects)
    return values, [str(warning.message) for warning in caught]


def refusal(function, *args, **kwargs):
    """The message of the CheckpointError that the call must raise."""
    try:
        function(*args, **kwargs)
    except zerorng.CheckpointError as error:
        return str(error)
    raise AssertionError(f"{function.__name__} raised nothing")


def data_files(path):
    return sorted(path.glob("*.safetensors"))


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


def fields_of(path):
    fields = json.loads((path / "manifest.json").read_text())
    return {key: value for key, value in fields.items() if key not in ("format", "version", "checksum", "order")}


def rewrite_manifest(path, fields, order=1, version=manifest.VERSION):
    """With a checksum that is right."""
    (path / "manifest.json").write_bytes(manifest.serialize(order, fields | {"version": version}))


@contextlib.contextmanager
def watching_bytes():
    """Count the bytes that this thread has `copied` into the host's memory, and `hashed` there to compare tensors."""
    counts, blocks_of = collections.Counter(), content.blocks_of

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function.overloadpacket.__name__ in ("_to_copy", "clone", "copy_", "cat") and result.is_cpu:
                counts["copied"] += result.nbytes
            return result

    def counted(elements):
        counts["hashed"] += elements.nbytes
        return blocks_of(elements)

    with Copies(), mock.patch.object(content, "blocks_of", counted):
        yield counts
