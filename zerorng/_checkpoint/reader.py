"""Reading any part of a saved tensor, however it was split. Every byte is checked on the way."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from zerorng._checkpoint import datafile, manifest
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import Leaf, Stored
from zerorng._checkpoint.tensors import BLOCK_BYTES, Box, flat, memory_of

_MAX_OPEN_FILES = 128
_BATCH_BYTES = 32 * BLOCK_BYTES


class Checkpoint(contextlib.AbstractContextManager["Checkpoint"]):
    """A manifest, and its files, which are opened as they are needed."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, manifest.read(path)
        self._open: dict[int, datafile.Reader] = {}
        self._scratch = memoryview(bytearray(BLOCK_BYTES))

    def __exit__(self, *_: object) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def check_files(self, share: int = 0, shares: int = 1) -> None:
        """Check that one share of the files are there, whole, and this checkpoint's. Their tensors are not read."""
        for index in range(share, len(self.manifest.files), shares):
            self._file(index)

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check every byte of one share of the files."""
        self.check_files(share, shares)
        runs = [(run, tensor) for tensor in self.manifest.tensors.values() for run in tensor.runs]
        for run, tensor in sorted(runs, key=lambda pair: (pair[0].file, pair[0].offset)):
            if run.file % shares == share:
                self.read(tensor, run.start, run.stop, None)

    def read(self, tensor: Stored, start: int, stop: int, out: torch.Tensor | None) -> None:
        """Check elements [start, stop), and put them in the flat CPU tensor `out` if there is one."""
        if start == stop:
            return
        width, memory = tensor.dtype.itemsize, None if out is None else memory_of(out)
        for run in tensor.runs[bisect.bisect_right(tensor.runs, start, key=lambda run: run.stop) :]:
            if run.start >= stop:
                break
            low, high = max(start, run.start), min(stop, run.stop)
            target = None if memory is None else memory[(low - start) * width : (high - start) * width]
            size, first, last = ((at - run.start) * width for at in (run.stop, low, high))
            self._file(run.file).read(run, size, first, last, target, self._scratch)

    def _file(self, index: int) -> datafile.Reader:
        if index not in self._open:
            if len(self._open) == _MAX_OPEN_FILES:
                self._open.popitem()[1].close()
            self._open[index] = datafile.Reader(self.path, self.manifest.files[index])
        return self._open[index]


class SavedTensor:
    """A tensor that is still on the disk, as blocks that the ranks of a tensor group held."""

    def __init__(self, checkpoint: Checkpoint, name: str, leaves: list[Leaf]) -> None:
        stored = checkpoint.manifest.tensors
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
        return self._checkpoint.manifest.tensors[self.ids[block]]
