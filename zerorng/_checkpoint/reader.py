"""Reading any part of a saved tensor, however it was split. Every byte is checked on the way."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from zerorng._checkpoint import datafile, disk, manifest
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import Annex, Entry, Leaf, Stored, Variant
from zerorng._checkpoint.stripes import runs_between
from zerorng._checkpoint.tensors import BLOCK_BYTES, Box, flat, memory_of

_Result = TypeVar("_Result")

_MAX_OPEN_FILES = 128
_BATCH_BYTES = 32 * BLOCK_BYTES


class Checkpoint(contextlib.AbstractContextManager["Checkpoint"]):
    """A manifest, and its files, which are opened as they are needed. A read that meets an outage is tried again.

    `tensors` has the manifest's, and those of the variants that have been asked for.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, disk.patiently(lambda: manifest.read(path))
        self.tensors = dict(self.manifest.tensors)
        self._open: dict[int, datafile.Reader] = {}
        self._headers: dict[int, datafile.Header] = {}
        self._annexes: dict[int, Annex] = {}
        self._scratch = memoryview(bytearray(BLOCK_BYTES))

    def __exit__(self, *_: object) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def variant(self, entry: Entry, rank: int) -> Variant:
        """What a saved rank held of one of the manifest's entries."""
        if (variant := entry.variants[entry.numbers[rank]]) is not None:
            return variant
        if rank not in self._annexes:
            annex = self._annexes[rank] = manifest.parse_annex(
                self._header(rank).annex, self.manifest, self._path(rank)
            )
            self.tensors.update({key: tensor for key, tensor in annex.tensors.items() if key not in self.tensors})
        if entry is self.manifest.random:
            return self._annexes[rank].random
        name = next(name for name, each in self.manifest.objects.items() if each is entry)
        with manifest.checking(self._path(rank)):
            return self._annexes[rank].objects[name]

    def check_files(self, share: int = 0, shares: int = 1) -> None:
        """Check that one share of the files are there, whole, and this checkpoint's. Their tensors are not read."""
        for index in range(share, len(self.manifest.files), shares):
            self._use(index, lambda _: None)

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check every byte of one share of the files."""
        self.check_files(share, shares)
        for index in range(share, len(self.manifest.files), shares):
            for extent in self._header(index).extents.values():
                self._read(index, extent, 0, extent.size, None)

    def read(self, tensor: Stored, start: int, stop: int, out: torch.Tensor | None) -> None:
        """Check elements [start, stop), and put them in the flat CPU tensor `out` if there is one."""
        if start == stop:
            return
        width, memory = tensor.dtype.itemsize, None if out is None else memory_of(out)
        for run in runs_between(tensor.stripes, start, stop):
            extent = self._header(run.file).extents.get(datafile.run_name(tensor.id, run.start))
            if extent is None or extent.size != (run.stop - run.start) * width:
                raise CheckpointError(f"{self._path(run.file)} lacks a listed run. Use another checkpoint.")
            low, high = max(start, run.start), min(stop, run.stop)
            target = None if memory is None else memory[(low - start) * width : (high - start) * width]
            self._read(run.file, extent, (low - run.start) * width, (high - run.start) * width, target)

    def _read(self, index: int, extent: datafile.Extent, start: int, stop: int, out: memoryview | None) -> None:
        self._use(index, lambda file: file.read(extent, start, stop, out, self._scratch))

    def _header(self, index: int) -> datafile.Header:
        if index not in self._headers:
            self._headers[index] = self._use(index, datafile.Reader.parse_header)
        return self._headers[index]

    def _path(self, index: int) -> Path:
        return self.path / self.manifest.files[index].name

    def _use(self, index: int, use: Callable[[datafile.Reader], _Result]) -> _Result:
        def attempt() -> _Result:
            if index not in self._open:
                if len(self._open) == _MAX_OPEN_FILES:
                    self._open.popitem()[1].close()
                self._open[index] = datafile.Reader(self.path, self.manifest.files[index])
            try:
                return use(self._open[index])
            except CheckpointError:
                self._open.pop(index).close()  # A handle that has gone stale stays so.
                raise

        return disk.patiently(attempt)


class SavedTensor:
    """A tensor that is still on the disk, as blocks that the ranks of a tensor group held."""

    def __init__(self, checkpoint: Checkpoint, name: str, leaves: list[Leaf]) -> None:
        stored = checkpoint.tensors
        self.name, self.shape, self.dtype = name, leaves[0].shape, stored[leaves[0].id].dtype
        self.is_shard = leaves[0].is_shard
        alike = [leaf for leaf in leaves if (leaf.shape, stored[leaf.id].dtype) == (self.shape, self.dtype)]
        self.ids = {leaf.box: leaf.id for leaf in reversed(alike)}  # The first leaf with a box wins.
        self._checkpoint = checkpoint

    def verify(self, box: Box) -> None:
        """Check all that `fill` would read."""
        if box in self.ids:
            self._checkpoint.read(self._stored(box), 0, box.numel, None)
            return
        for block, _, start, stop in self._batches(box):
            self._checkpoint.read(self._stored(block), start, stop, None)

    def read(self, box: Box | None = None) -> torch.Tensor:
        """A block, by default the whole."""
        box = box or Box.whole(self.shape)
        return self.read_flat(box, 0, box.numel).view(box.shape)

    def read_flat(self, box: Box, start: int, stop: int) -> torch.Tensor:
        """Elements [start, stop) of a block, in row-major order."""
        if box in self.ids or start == stop:
            out = torch.empty(stop - start, dtype=self.dtype, device="cpu")
            if stop > start:
                self._checkpoint.read(self._stored(box), start, stop, out)
            return out
        row = math.prod(box.shape[1:])
        rows = box.rows(start // row, -(-stop // row))
        self._require_covered(rows)
        out = torch.empty(rows.shape, dtype=self.dtype, device="cpu")
        self.fill(rows, out)
        return flat(out) if rows.numel == stop - start else flat(out)[start % row : start % row + stop - start].clone()

    def fill(self, box: Box, out: torch.Tensor) -> None:
        """Put a block in `out`, which has its shape, and any device, dtype and strides."""
        is_plain = out.is_cpu and out.is_contiguous() and not out.is_conj() and not out.is_neg()
        if box in self.ids and is_plain and out.dtype == self.dtype:
            self._checkpoint.read(self._stored(box), 0, box.numel, flat(out))
        elif not box.shape:
            out.copy_(self.read(box))
        else:
            for block, rows, start, stop in self._batches(box):
                common = rows.overlap(box)
                out[common.within(box)] = self.read_flat(block, start, stop).view(rows.shape)[common.within(rows)]

    def _batches(self, box: Box) -> Iterator[tuple[Box, Box, int, int]]:
        """The saved rows that reach into `box`, a few at a time: their block, themselves, and their elements in it."""
        self._require_covered(box)
        for block in self.ids:
            if (common := block.overlap(box)).numel:
                row, first = math.prod(block.shape[1:]), common.offset[0] - block.offset[0]
                step = max(_BATCH_BYTES // (row * self.dtype.itemsize), 1)
                for low in range(first, first + common.shape[0], step):
                    high = min(low + step, first + common.shape[0])
                    yield block, block.rows(low, high), low * row, high * row

    def _require_covered(self, box: Box) -> None:
        parts = [common for block in self.ids if (common := block.overlap(box)).numel]
        is_disjoint = not any(a.overlap(b).numel for index, a in enumerate(parts) for b in parts[:index])
        if not is_disjoint or sum(part.numel for part in parts) != box.numel:
            raise CheckpointError(
                f"The saved parts of {self.name} do not make up the part that this rank needs. Load it at the "
                "layout that saved it."
            )

    def _stored(self, block: Box) -> Stored:
        return self._checkpoint.tensors[self.ids[block]]
