"""manifest.json: what a checkpoint holds, and where. Nothing in it is used before all of it has been checked."""

from __future__ import annotations

import codecs
import contextlib
import json
import math
import os
import re
import stat
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from zerorng._checkpoint import disk, values
from zerorng._checkpoint.errors import CheckpointError, MissingCheckpointError
from zerorng._checkpoint.places import Places
from zerorng._checkpoint.stripes import Stripe
from zerorng._checkpoint.tensors import BLOCK_BYTES, STORED_AS, Box
from zerorng._checkpoint.values import Keys, Node

NAME, FORMAT, VERSION = "manifest.json", "zerorng-checkpoint", 2
NEXT = "manifest.next.json"  # Where a manifest is written first. It stands in while NAME is missing or unfinished.
MODULE, OPTIMIZER, STATEFUL, VALUE = KINDS = ("module", "optimizer", "stateful", "value")
MAX_BYTES = 1 << 30
CHECKSUM_BYTES = 8
_MAX_NESTING = 4 * values.MAX_DEPTH + 16
_MAX_COUNT = 1 << 62
_HEAD = re.compile(rb'\{"format":"zerorng-checkpoint","version":\d+,"checksum":"([0-9a-f]{32})","order":(\d{1,19}),')


class File(NamedTuple):
    """One rank's safetensors file: a header, runs of elements, and a checksum for each block of each run."""

    name: str
    size: int
    header_bytes: int
    blocks: int
    checksum: str  # of the header and the blocks' checksums


class Stored(NamedTuple):
    """A tensor in the files, and the stripes that make it up."""

    id: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    stripes: list[Stripe]


class Leaf(NamedTuple):
    """A tensor in a value: the stored tensor `id` is the block `box` of one of shape `shape`."""

    id: str
    box: Box
    shape: tuple[int, ...]
    is_shard: bool


class Parameter(NamedTuple):
    """What an optimizer's parameter was."""

    name: str | None
    shape: tuple[int, ...]
    is_split: bool


@dataclass(frozen=True, eq=False)
class Variant:
    """An object's state, as one or more ranks held it."""

    state: Node
    leaves: dict[Keys, Leaf]
    parameters: list[Parameter]  # an optimizer's
    buffers: frozenset[str]  # a module's keys that are not parameters
    is_sharded: bool  # whether a zerorng optimizer held it


class Entry(NamedTuple):
    """One saved object: what it was, and the variant that each rank held."""

    kind: str
    class_name: str
    numbers: list[int]  # by rank, into `variants`
    variants: list[Variant | None]  # None for one that is in its rank's annex


class Annex(NamedTuple):
    """What one rank alone held. It is described in that rank's file, so that other ranks need not read of it."""

    objects: dict[str, Variant]
    random: Variant
    tensors: dict[str, Stored]


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's table of contents, read and checked."""

    version: int
    id: str
    order: int
    places: Places
    files: list[File]
    tensors: dict[str, Stored]
    objects: dict[str, Entry]
    random: Entry


def file_name(save_id: str, rank: int) -> str:
    return f"rank-{rank:05d}-{save_id}.safetensors"


def blocks_in(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def serialize(order: int, fields: dict[str, Any]) -> bytes:
    """The file's bytes. Its checksum is taken with zeros in its own place."""
    head = {"format": FORMAT, "version": VERSION, "checksum": "0" * 32, "order": order}
    text = json.dumps(head | fields, separators=(",", ":"), allow_nan=False).encode()
    return text.replace(b"0" * 32, xxhash.xxh3_128_hexdigest(text).encode(), 1)


def open_regular(path: Path) -> int:
    """A descriptor to read from. A pipe or a device in a file's place would block for ever."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(f"{path.name} is not a regular file")
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def locate(folder: Path) -> Path:
    """The file that is the folder's manifest, if any is."""
    disk.refresh(folder)
    if disk.exists(folder / NEXT) and not _is_whole(folder / NAME) and _is_whole(folder / NEXT):
        return folder / NEXT
    return folder / NAME


def peek_order(folder: Path) -> int | None:
    """The `order` of the checkpoint in `folder`, from the first bytes alone; None if it doesn't look like one."""
    try:
        with open(open_regular(locate(folder)), "rb") as file:
            head = _HEAD.match(file.read(256).removeprefix(codecs.BOM_UTF8))
    except OSError as error:
        if disk.is_outage(error):
            raise
        return None
    return int(head[2]) if head and int(head[2]) < _MAX_COUNT else None


def read(folder: Path) -> Manifest:
    try:
        return _read(locate(folder))
    except FileNotFoundError:
        raise MissingCheckpointError(
            f"There is no checkpoint at {folder}: {NAME} is missing. Give the path that zerorng.save() got, or "
            "find one in a run's folder with zerorng.latest_checkpoint()."
        ) from None
    except NotADirectoryError:
        raise CheckpointError(f"{folder} is a file, and a checkpoint is a folder that zerorng.save() made.") from None
    except OSError as error:
        raise CheckpointError(f"{folder / NAME} can't be read: {error}.") from error


def _read(path: Path) -> Manifest:
    with open(open_regular(path), "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
            raise CheckpointError(f"{path} has {size} bytes, and a manifest has at most {MAX_BYTES}.")
        return parse(file.read(size), path)


def _is_whole(path: Path) -> bool:
    try:
        _read(path)
    except (OSError, CheckpointError) as error:
        if disk.is_outage(error):
            raise
        return isinstance(error, NewerFormatError)
    return True


class NewerFormatError(CheckpointError):
    """The error for a checkpoint in a later format: it may be good, but this version can't tell."""


def parse(text: bytes, path: Path) -> Manifest:
    """Check everything. Whatever `text` is, only CheckpointError is raised."""
    text = text.removeprefix(codecs.BOM_UTF8).rstrip()  # An editor may have added these.
    with checking(path):
        fields = load_json(text)
        _require(fields["format"] == FORMAT, "it is not zerorng's")
        if _count(fields["version"]) > VERSION:
            raise NewerFormatError(
                f"{path} has format version {fields['version']}, and this zerorng reads up to {VERSION}. "
                "Upgrade zerorng."
            )
        head = _HEAD.match(text)
        blank = head and text[: head.start(1)] + b"0" * 32 + text[head.end(1) :]
        _require(blank and xxhash.xxh3_128_hexdigest(blank) == fields["checksum"], "its checksum is wrong")
        _require(fields["version"] > 0, "its version is 0")
        return _manifest(fields)


def parse_annex(text: str, manifest: Manifest, path: Path) -> Annex:
    """As `parse`, for the annex of the data file at `path`."""
    with checking(path):
        fields = load_json(text.encode())
        own = _tensors(fields["tensors"], manifest.files, manifest.version)
        tensors = ChainMap(manifest.tensors, own)
        objects = {name: _variant(variant, tensors) for name, variant in fields["objects"].items()}
        return Annex(objects, _variant(fields["random"], tensors), own)


def load_json(text: bytes) -> Any:
    _require(_nesting(text) <= _MAX_NESTING, f"it is nested more than {_MAX_NESTING} deep")
    return json.loads(text.decode())


@contextlib.contextmanager
def checking(path: Path) -> Iterator[None]:
    """A block in which any error means that the file at `path` is malformed."""
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        why = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise CheckpointError(f"{path} is damaged: {why:.200}. Use another checkpoint.") from error


def leaf_of(node: Node, tensors: Mapping[str, Stored]) -> Leaf:
    if "tensor" in node:
        shape = tensors[node["tensor"]].shape
        return Leaf(node["tensor"], Box.whole(shape), shape, is_shard=False)
    tensor_id, offset, whole = node["shard"]
    box, shape = Box(tuple(map(_count, offset)), tensors[tensor_id].shape), _shape(whole)
    _require(all(at + size <= end for at, size, end in zip(*box, shape, strict=True)), "a shard is out of bounds")
    return Leaf(tensor_id, box, shape, is_shard=True)


def _manifest(fields: dict[str, Any]) -> Manifest:
    save_id = fields["id"]
    _require(re.fullmatch("[0-9a-f]{16}", save_id), "its id is malformed")
    places = Places.from_json(fields["layout"])
    files = [
        File(f["name"], _count(f["size"]), _count(f["header_bytes"]), _count(f["blocks"]), _text(f["checksum"]))
        for f in fields["files"]
    ]
    _require(len(files) == len(places.coordinates), "it does not list one file a rank")
    for rank, file in enumerate(files):
        _require(file.name == file_name(save_id, rank), f"{file.name!r:.80} is not the name of rank {rank}'s file")
        _require(file.header_bytes + CHECKSUM_BYTES * file.blocks <= file.size, f"{file.name} is too short")
    tensors = _tensors(fields["tensors"], files, fields["version"])
    objects = {name: _entry(entry, len(files), tensors) for name, entry in fields["objects"].items()}
    random = _entry(fields["random"], len(files), tensors)
    return Manifest(fields["version"], save_id, _count(fields["order"]), places, files, tensors, objects, random)


def _tensors(table: dict[str, Any], files: list[File], version: int) -> dict[str, Stored]:
    tensors = {}
    for key, fields in table.items():
        _require(fields["dtype"] in STORED_AS, f"the dtype {fields['dtype']!r:.40} is unknown")
        dtype, shape = getattr(torch, fields["dtype"]), _shape(fields["shape"])
        rows = fields["stripes"] if version > 1 else _stripes_of_format_1(fields["runs"], files, dtype.itemsize)
        tensors[key] = Stored(key, dtype, shape, _stripes(rows, len(files), math.prod(shape)))
    claimed = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors.values())
    _require(claimed <= sum(file.size for file in files), "its tensors are larger than its files")
    return tensors


def _stripes(rows: list[Any], files: int, numel: int) -> list[Stripe]:
    stripes, covered = [], 0
    for start, file, length, runs, stride in rows:
        stripe = Stripe(_count(start), _count(file), _count(length), _count(runs), stride)
        _require(covered == start < stripe.stop, "a tensor's runs leave a gap or overlap")
        _require(type(stride) is int and file < files and 0 <= file + (runs - 1) * stride < files, "a file is unknown")
        stripes.append(stripe)
        covered = stripe.stop
    _require(covered == numel, "a tensor's runs do not cover it")
    return stripes


def _stripes_of_format_1(runs: list[Any], files: list[File], itemsize: int) -> list[Stripe]:
    """It lists every run, with the place in its file that the file's header also gives."""
    stripes = []
    for run in runs:
        number, start, stop, offset, first_block = map(_count, run)
        file, size = files[number], (stop - start) * itemsize
        inside = file.header_bytes <= offset <= file.size - CHECKSUM_BYTES * file.blocks - size
        _require(inside and first_block + blocks_in(size) <= file.blocks, "a run lies outside its file")
        stripes.append(Stripe(start, number, stop - start))
    return stripes


def _entry(fields: dict[str, Any], ranks: int, tensors: dict[str, Stored]) -> Entry:
    _require(fields["kind"] in KINDS, f"the kind {fields['kind']!r:.40} is unknown")
    variants = [None if variant is None else _variant(variant, tensors) for variant in fields["variants"]]
    numbers = list(map(_count, fields["ranks"]))
    _require(len(numbers) == ranks and max(numbers) < len(variants), "an object lacks some ranks' state")
    return Entry(fields["kind"], _text(fields["class"]), numbers, variants)


def _variant(fields: dict[str, Any], tensors: Mapping[str, Stored]) -> Variant:
    leaves: dict[Keys, Leaf] = {}

    def note(keys: Keys, node: Node) -> Leaf:
        leaves[keys] = leaf_of(node, tensors)
        return leaves[keys]

    state = values.decode(fields["state"], note)
    if fields.get("sharded"):
        is_whole = isinstance(state["state"], dict) and isinstance(state["param_groups"][0], dict)
        _require(
            is_whole and all(isinstance(one, dict) for one in state["state"].values()), "an optimizer is malformed"
        )
    parameters = [
        Parameter(None if name is None else _text(name), _shape(shape), bool(is_split))
        for name, shape, is_split in fields.get("parameters", ())
    ]
    buffers = frozenset(map(_text, fields.get("buffers", ())))
    return Variant(fields["state"], leaves, parameters, buffers, bool(fields.get("sharded")))


def _nesting(text: bytes) -> int:
    """How deep the brackets go. The JSON parser recurses, so this comes first."""
    outside_strings = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
    brackets = outside_strings.translate(steps, bytes(set(range(256)) - set(b"[{]}")))
    return int(np.frombuffer(brackets, np.int8).cumsum(dtype=np.int32).max(initial=0))


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < _MAX_COUNT:
        raise ValueError(f"{value!r:.40} is not a count")
    return value


def _text(value: Any) -> str:
    _require(isinstance(value, str), "a name is not a string")
    return str(value)


def _shape(sizes: Any) -> tuple[int, ...]:
    _require(isinstance(sizes, list) and len(sizes) <= 64, "a shape is malformed")
    _require(math.prod(_count(size) or 1 for size in sizes) < _MAX_COUNT // 16, "a shape is too large")
    return tuple(sizes)
