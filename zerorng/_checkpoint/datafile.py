"""One rank's safetensors file, written and read a block at a time.

The safetensors library reads these files, but can't do this job: it takes no checksums, and can't read into
memory that exists already.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from zerorng._checkpoint import disk, manifest
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import CHECKSUM_BYTES, File, blocks_in, open_regular
from zerorng._checkpoint.tensors import BLOCK_BYTES, STORED_AS, blocks_of, dtype_name, flat

_WRITE_BACK_BYTES = 16 * BLOCK_BYTES
_METADATA, _ANNEX, _CHECKSUMS = "__metadata__", "zerorng_annex", "checksums"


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


class Extent(NamedTuple):
    """Where a run's bytes are in their file, and the number of their first checksum."""

    offset: int
    size: int
    first_block: int


class Header(NamedTuple):
    """What a file says of itself: its runs by name, in the order of their bytes, and its annex as JSON."""

    extents: dict[str, Extent]
    annex: str


def run_name(tensor_id: str, start: int) -> str:
    return f"{tensor_id}@{start}"


def write(path: Path, fragments: list[Fragment], annex: dict[str, Any] | None) -> File:
    """Make the file, from its first byte to its last as an object store needs it, and flush it to the disk."""
    fragments = sorted(fragments, key=lambda fragment: -fragment.source.itemsize)  # so that each is aligned
    header = _header(path.name, fragments, annex)
    checksums, offset = bytearray(), len(header)
    descriptor = disk.create(path)
    try:
        disk.write_all(descriptor, header)
        flushed = 0
        for fragment in fragments:
            for block in blocks_of(fragment.elements()):
                checksums += xxhash.xxh3_64_digest(block)
                disk.write_all(descriptor, block)
                offset += len(block)
                if offset - flushed >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
                    # Linux starts writing these pages out now, beside the copying, and not all at the fsync.
                    os.posix_fadvise(descriptor, flushed, offset - flushed, os.POSIX_FADV_DONTNEED)
                    flushed = offset
        disk.write_all(descriptor, bytes(checksums))
        disk.flush(descriptor)
    finally:
        os.close(descriptor)
    checksum = xxhash.xxh3_128_hexdigest(header + checksums)
    return File(path.name, offset + len(checksums), len(header), len(checksums) // CHECKSUM_BYTES, checksum)


def _header(name: str, fragments: list[Fragment], annex: dict[str, Any] | None) -> bytes:
    metadata = {"format": "pt", "zerorng_file": name}
    if annex is not None:
        metadata[_ANNEX] = json.dumps(annex, separators=(",", ":"), allow_nan=False)
    entries: dict[str, object] = {_METADATA: metadata}
    end = 0
    for fragment in fragments:
        dtype = STORED_AS[dtype_name(fragment.source.dtype)]
        shape = [fragment.stop - fragment.start if dtype else fragment.size]
        entry = {"dtype": dtype or "U8", "shape": shape, "data_offsets": [end, end := end + fragment.size]}
        entries[run_name(fragment.id, fragment.start)] = entry
    size = CHECKSUM_BYTES * sum(blocks_in(fragment.size) for fragment in fragments)
    entries[_CHECKSUMS] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class Reader:
    """An open file whose size, header and table of checksums are the ones that the manifest lists."""

    def __init__(self, folder: Path, file: File) -> None:
        self._path, self._file = folder / file.name, file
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
            self._header, self._checksums = self._read_ends(file)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._descriptor)

    def parse_header(self) -> Header:
        extents, end, blocks = {}, 0, 0
        with manifest.checking(self._path):
            entries = manifest.load_json(self._header[8:])
            annex = entries.pop(_METADATA).get(_ANNEX, "")
            del entries[_CHECKSUMS]
            for name, entry in entries.items():
                start, stop = map(int, entry["data_offsets"])
                if not end == start < stop:
                    raise ValueError("its runs leave a gap or overlap")
                extents[name] = Extent(len(self._header) + start, stop - start, blocks)
                end, blocks = stop, blocks + blocks_in(stop - start)
            if (blocks, len(self._header) + end + len(self._checksums)) != (self._file.blocks, self._file.size):
                raise ValueError("its runs do not fill it")
        return Header(extents, str(annex))

    def read(self, run: Extent, start: int, stop: int, out: memoryview | None, scratch: memoryview) -> None:
        """Check bytes [start, stop) of a run, and put them in `out` if there is one."""
        for low in range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES):
            high = min(low + BLOCK_BYTES, run.size)
            if out is not None and start <= low and high <= stop:
                self._read_block(run, low, out[low - start : high - start])
                continue
            self._read_block(run, low, scratch[: high - low])
            if out is not None:
                first, last = max(low, start), min(high, stop)
                out[first - start : last - start] = scratch[first - low : last - low]

    def _read_block(self, run: Extent, low: int, block: memoryview) -> None:
        self._read_into(block, run.offset + low)
        at = CHECKSUM_BYTES * (run.first_block + low // BLOCK_BYTES)
        if xxhash.xxh3_64_digest(block) != self._checksums[at : at + CHECKSUM_BYTES]:
            raise self._damaged(f"the {len(block)} bytes from offset {run.offset + low} have a wrong checksum")

    def _read_ends(self, file: File) -> tuple[bytes, bytes]:
        """The header and the table of checksums."""
        if (size := os.fstat(self._descriptor).st_size) != file.size:
            cut = "it is truncated or another file: " if size < file.size else ""
            raise self._damaged(f"{cut}it has {size} bytes, and the manifest lists {file.size}")
        header = b"".join(self._blocks(0, file.header_bytes))
        checksums = b"".join(self._blocks(size - CHECKSUM_BYTES * file.blocks, size))
        if xxhash.xxh3_128_hexdigest(header + checksums) != file.checksum:
            raise self._damaged("its checksum is wrong, so it was altered or is another rank's or checkpoint's")
        return header, checksums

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
