from typing_extensions import Buffer

_Flat = tuple[int, int, int]  # address, dtype code, numel

def supported_isas() -> list[str]: ...
def use_isa(name: str, /) -> None: ...
def pack(table: Buffer, pieces: Buffer, buffer: _Flat, lane_starts: Buffer, threads: int, /) -> None: ...
def unpack(table: Buffer, pieces: Buffer, buffer: _Flat, lane_starts: Buffer, threads: int, /) -> None: ...
def ordered_sum(
    shards: Buffer,
    pieces: Buffer,
    buffer: _Flat,
    row_starts: Buffer,
    fresh: Buffer,
    own: Buffer | None,
    squares: Buffer | None,
    row_of: Buffer | None,
    threads: int,
    /,
) -> None: ...
def sum_squares(table: Buffer, pieces: Buffer, squares: Buffer, row_of: Buffer | None, threads: int, /) -> None: ...
def adam(
    params: Buffer,
    grads: Buffer,
    masters: Buffer,
    first: Buffer,
    second: Buffer,
    pieces: Buffer,
    coefficients: Buffer,
    row_of: Buffer,
    divisor: float,
    clip: float,
    threads: int,
    /,
) -> None: ...

sgd = adam

def dropout(
    out_address: int,
    in_address: int,
    dtype_code: int,
    rows: int,
    run: int,
    first: int,
    row_stride: int,
    key_and_counter: tuple[int, int, int, int],
    threshold: int,
    scale: float,
    threads: int,
    /,
) -> None: ...

# Linux only.
def publish(address: int, value: int, /) -> None: ...
def await_counters(
    address: int, stride_bytes: int, count: int, target: int, spin_s: float, timeout_s: float, /
) -> int: ...
