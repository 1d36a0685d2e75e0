"""One rank's safetensors file, written and read a block at a time.

The safetensors library reads these files, but can't do this job: it takes no checksums, and can't read into
memory that exists already.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash

from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import CHECKSUM_BYTES, File, Run, blocks_in, open_regular
from zerorng._checkpoint.tensors import BLOCK_BYTES, STORED_AS, blocks_of, dtype_name, flat

_WRITE_BACK_BYTES = 16 * BLOCK_BYTES


class Fragment(NamedTuple):
    """A part of a tensor to write: its elements [start, stop), which `source` holds from its element `skip` on."""

    id: str
    start: int
    stop: int
    source: torch.Tensor
    skip: int = 0

    @property
    def size(self) -> int:
        return (self.stop - self.start) * self.source.itemsize

    def elements(self) -> torch.Tensor:
        return flat(self.source)[self.skip : self.skip + self.stop - self.start]


def write(path: Path, rank: int, fragments: list[Fragment]) -> tuple[File, list[tuple[str, Run]]]:
    """Fill the empty file that rank 0 made, and flush it to the disk."""
    fragments = sorted(fragments, key=lambda fragment: -fragment.source.itemsize)  # so that each is aligned
    header = _header(path.name, fragments)
    runs, checksums, offset = [], bytearray(), len(header)
    descriptor = os.open(path, os.O_WRONLY)
    try:
        _write_all(descriptor, header)
        flushed = 0
        for fragment in fragments:
            runs.append(
                (fragment.id, Run(rank, fragment.start, fragment.stop, offset, len(checksums) // CHECKSUM_BYTES))
            )
            for block in blocks_of(fragment.elements()):
                checksums += xxhash.xxh3_64_digest(block)
                _write_all(descriptor, block)
                offset += len(block)
                if offset - flushed >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
                    # Linux starts writing these pages out now, beside the copying, and not all at the fsync.
                    os.posix_fadvise(descriptor, flushed, offset - flushed, os.POSIX_FADV_DONTNEED)
                    flushed = offset
        _write_all(descriptor, bytes(checksums))
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    checksum = xxhash.xxh3_128_hexdigest(header + checksums)
    return File(path.name, offset + len(checksums), len(header), len(checksums) // CHECKSUM_BYTES, checksum), runs


def _header(name: str, fragments: list[Fragment]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt", "zerorng_file": name}}
    end = 0
    for fragment in fragments:
        dtype = STORED_AS[dtype_name(fragment.source.dtype)]
        shape = [fragment.stop - fragment.start if dtype else fragment.size]
        entry = {"dtype": dtype or "U8", "shape": shape, "data_offsets": [end, end := end + fragment.size]}
        entries[f"{fragment.id}@{fragment.start}"] = entry
    size = CHECKSUM_BYTES * sum(blocks_in(fragment.size) for fragment in fragments)
    entries["checksums"] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_all(descriptor: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


class Reader:
    """An open file whose size, header and table of checksums are the ones that the manifest lists."""

    def __init__(self, folder: Path, file: File) -> None:
        self._path = folder / file.name
        try:
            self._descriptor = open_regular(self._path)
        except FileNotFoundError:
            raise CheckpointError(
                f"{self._path} is missing. If another host wrote it, the hosts do not share a file system: put "
                "checkpoints on one that they share. Otherwise use another checkpoint."
            ) from None
        except OSError as error:
            raise CheckpointError(f"{self._path} can't be read: {error}.") from error
        try:
            self._checksums = self._read_checksums(file)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._descriptor)

    def read(self, run: Run, size: int, start: int, stop: int, out: memoryview | None, scratch: memoryview) -> None:
        """Check bytes [start, stop) of a run of `size` bytes, and put them in `out` if there is one."""
        for low in range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES):
            high = min(low + BLOCK_BYTES, size)
            if out is not None and start <= low and high <= stop:
                self._read_block(run, low, out[low - start : high - start])
                continue
            self._read_block(run, low, scratch[: high - low])
            if out is not None:
                first, last = max(low, start), min(high, stop)
                out[first - start : last - start] = scratch[first - low : last - low]

    def _read_block(self, run: Run, low: int, block: memoryview) -> None:
        self._read_into(block, run.offset + low)
        at = CHECKSUM_BYTES * (run.first_block + low // BLOCK_BYTES)
        if xxhash.xxh3_64_digest(block) != self._checksums[at : at + CHECKSUM_BYTES]:
            raise self._damaged(f"the {len(block)} bytes from offset {run.offset + low} have a wrong checksum")

    def _read_checksums(self, file: File) -> bytes:
        if (size := os.fstat(self._descriptor).st_size) != file.size:
            cut = "it is truncated or another file: " if size < file.size else ""
            raise self._damaged(f"{cut}it has {size} bytes, and the manifest lists {file.size}")
        digest, table_bytes = xxhash.xxh3_128(), CHECKSUM_BYTES * file.blocks
        for block in self._blocks(0, file.header_bytes):
            digest.update(block)
        checksums = b"".join(self._blocks(size - table_bytes, size))
        digest.update(checksums)
        if digest.hexdigest() != file.checksum:
            raise self._damaged("its checksum is wrong, so it was altered or is another rank's or checkpoint's")
        return checksums

    def _blocks(self, start: int, stop: int) -> Iterator[memoryview]:
        for low in range(start, stop, BLOCK_BYTES):
            block = memoryview(bytearray(min(BLOCK_BYTES, stop - low)))
            self._read_into(block, low)
            yield block

    def _read_into(self, out: memoryview, offset: int) -> None:
        while out:
            try:
                count = os.preadv(self._descriptor, [out], offset)
            except OSError as error:
                raise CheckpointError(f"{self._path} can't be read: {error}.") from error
            if not count:
                raise self._damaged("it is truncated")
            out, offset = out[count:], offset + count

    def _damaged(self, why: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is damaged: {why}. Use another checkpoint.")
