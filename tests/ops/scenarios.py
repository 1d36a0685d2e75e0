"""Random calls of each kernel, for comparing one backend's bits with another's.

A scenario builds its inputs from a `Case`, runs its kernel, and returns everything that the kernel could have touched.
"""

import dataclasses
import itertools

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st

from zerorng import _ops as ops
from zerorng._ops import compact

CPU = torch.device("cpu")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SPECIALS = [
    0.0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1e-45,
    -1e-40,
    6e-8,
    2**-25,
    65504.0,
    65520.0,
    3e38,
    1 + 2**-8,
    1 + 2**-11,
]
UNSCALED = ops.Scale(divisor=1.0, clip=1.0)
GUARD = 3  # Elements on each side of every tensor, which must come back unchanged.


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    sizes: tuple[int, ...]
    dtype: torch.dtype
    values: str = "normal"  # Or "wide" for any exponent, or "special" for zeros, infinities, NaNs and ties too.


cases = st.builds(
    Case,
    seed=st.integers(0, 2**31),
    sizes=st.lists(st.sampled_from([0, 1, 15, 127, 128, 129, 1031]) | st.integers(0, 700), max_size=5).map(tuple),
    dtype=st.sampled_from(FLOATS),
    values=st.sampled_from(["normal", "wide", "special"]),
)


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def int64s(values):
    return np.array(values, dtype=np.int64)


def table_of(*tensors, device=CPU):
    table = ops.TensorTable(len(tensors), device)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            table.put(index, tensor)
    return table


def whole_pieces(*sizes):
    offsets = np.cumsum([0, *sizes])
    return int64s([(index, 0, size, 0, offsets[index]) for index, size in enumerate(sizes)]).reshape(-1, 5)


def row_for(optimizer_class, step=1, **options):
    """The coefficients of a step of a torch optimizer with these options."""
    return ops.rule_for(optimizer_class).coefficients(optimizer_class([torch.zeros(1)], **options).defaults, step)


def assert_same_bits(actual, expected):
    """Lists of tensors are equal bit for bit, except that any NaN matches any other."""
    for number, (a, b) in enumerate(zip(actual, expected, strict=True)):
        a, b = a.detach().cpu().reshape(-1), b.detach().cpu().reshape(-1)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.dtype.itemsize]
        wrong = (a.view(integer) != b.view(integer)) & ~(a.isnan() & b.isnan())
        assert not wrong.any(), f"result {number} at {wrong.nonzero()[:4, 0]}: {a[wrong][:4]} != {b[wrong][:4]}"


class Builder:
    def __init__(self, case, device):
        self.case, self.device, self.rng = case, device, np.random.default_rng(case.seed)
        self.count = len(case.sizes)
        self.origins = self.rng.integers(0, 3, self.count) * ops.BLOCK_NUMEL
        self.working = torch.promote_types(case.dtype, torch.float32)
        self.memory = []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def tensor(self, numel, dtype):
        margin = GUARD + self.pick(0, 5)  # The wider one leaves the tensor aligned to 16 bytes.
        values = self.rng.standard_normal(numel + 2 * margin)
        if self.case.values != "normal":
            widest = {torch.float16: 20, torch.float64: 540}.get(dtype, 125)
            values *= 2.0 ** self.rng.integers(-widest - 20, widest, len(values)).clip(
                max=self.pick(widest, 0, -widest)
            )
        if self.case.values == "special":
            values = np.where(self.rng.random(len(values)) < 0.1, self.rng.choice(SPECIALS, len(values)), values)
        self.memory.append(torch.from_numpy(values).to(dtype).to(self.device))
        return self.memory[-1][margin : margin + numel]

    def table(self, *dtypes):
        """Each slot takes one of `dtypes`, where None leaves it empty."""
        table = ops.TensorTable(self.count, self.device)
        for index, size in enumerate(self.case.sizes):
            if (dtype := self.pick(*dtypes)) is not None:
                table.put(index, self.tensor(size, dtype), self.origins[index])
        return table

    def pieces(self, *, segments=1, unit=1):
        """All parameters cut at random multiples of `unit`, shuffled; and the length of a segment."""
        rows, offset = [], 0
        for index, size in enumerate(self.case.sizes):
            cuts = sorted([0, size, *(self.rng.integers(0, size + 1, self.pick(0, 1, 2)) // unit * unit)])
            for start, end in itertools.pairwise(cuts):
                rows.append((index, self.origins[index] + start, end - start, self.rng.integers(segments), offset))
                offset += end - start + self.pick(0, 0, 1, -(offset + end - start) % 8)
        return self.rng.permutation(int64s(rows).reshape(-1, 5)), offset + self.pick(0, -offset % 8)

    def row_of(self, rows):
        return self.rng.integers(-1, rows, self.count)


def pack(case, device=CPU):
    build = Builder(case, device)
    pieces, length = build.pieces(segments=3)
    sources = FLOATS[:3] if case.dtype == torch.float32 else (case.dtype, case.dtype)
    ops.pack(build.table(None, *sources), pieces, build.tensor(2 * length, case.dtype), int64s([length, -1, 0]))
    return build.memory


def unpack(case, device=CPU):
    build = Builder(case, device)
    pieces, length = build.pieces(segments=3)
    table = build.table(None, case.dtype, case.dtype)
    ops.unpack(table, pieces, build.tensor(2 * length, case.dtype), int64s([length, -1, 0]))
    return build.memory


def moves(case, device=CPU):
    """Planned once and run twice: two unpacks and two packs, in two dtypes."""
    build = Builder(case, device)
    planned = []
    for dtype in (case.dtype, build.pick(*FLOATS)) * 2:
        pieces, length = build.pieces(segments=3)
        table = build.table(build.pick(None, dtype, dtype), dtype)
        planned.append(ops.Move(table, pieces, build.tensor(2 * length, dtype), int64s([length, -1, 0])))
    run = ops.prepare_moves(planned[:2], planned[2:])
    run()
    for memory in build.memory:
        memory.neg_()
    run()
    return build.memory


def ordered_sum(case, device=CPU):
    build = Builder(case, device)
    squares = build.pick(None, ops.Squares(3, device), ops.Squares(3, device))
    if squares:
        squares.row_of = build.pick(None, build.row_of(3))
    pieces, length = build.pieces(unit=ops.BLOCK_NUMEL if squares else 1)
    row_starts = build.rng.choice([-1, 0, length, 2 * length], build.pick(0, 1, 2, 2, 3, 3, 16, 19))
    sent = build.pick(case.dtype, build.working)
    own = build.pick(None, *[build.table(None, case.dtype, case.dtype, sent)] * 3)
    buffer, fresh = build.tensor(3 * length, sent), build.rng.random(build.count) < 0.5
    ops.Sums(build.table(build.working), fresh, squares).add(pieces, buffer, row_starts, own)
    return [*build.memory, *([squares.words] if squares else [])]


def sum_squares(case, device=CPU):
    build = Builder(case, device)
    squares, table = ops.Squares(3, device), build.table(None, case.dtype, case.dtype, build.working)
    for row_of in (None, build.row_of(3)):
        ops.sum_squares(table, build.pieces(unit=ops.BLOCK_NUMEL)[0], squares, row_of)
    return [*build.memory, squares.words]


def _update(rule, build, rows):
    params = build.table(build.case.dtype, build.case.dtype, build.working, build.pick(*FLOATS))
    state = tuple(build.table(None) for _ in range(rule.state_count))
    tables = ops.UpdateTables(params, build.table(None), build.table(None), state)
    for index, param in enumerate(params.tensors):
        dtype, origin = torch.promote_types(param.dtype, torch.float32), build.origins[index]
        for table in (tables.grads, *state):
            table.put(index, build.tensor(len(param), dtype), origin)
        for k in rule.unsigned:
            state[k].tensors[index].abs_()
        if dtype != param.dtype:
            tables.masters.put(index, master := build.tensor(len(param), dtype), origin)
            param[len(param) // 4 :] = master[len(param) // 4 :]
    scale = ops.Scale(build.pick(1, 3.0, 1234.567), build.pick(1.0, 0.3))
    ops.Update(rule, tables, np.array(rows), build.row_of(len(rows)), scale).apply(build.pieces()[0])
    return build.memory


def _compact_update(rule, build, rows):
    """Each parameter has its own mix of forms. No NaN goes in, since a code would keep its sign, which may differ."""
    params, grads = build.table(build.case.dtype, *FLOATS[:3]), build.table(None)
    masters, *state = (ops.StateTable(build.count, build.device) for _ in range(1 + rule.state_count))
    for index, (param, origin) in enumerate(zip(params.tensors, build.origins, strict=True)):
        numel, wide = len(param), torch.promote_types(param.dtype, torch.float32)

        def moderate(dtype, numel=numel):
            return build.tensor(numel, dtype).nan_to_num_(0.0).clamp_(-6e4, 6e4)

        param.copy_(moderate(param.dtype))
        grads.put(index, moderate(wide), origin)
        if (form := build.pick(torch.int8, torch.int16, torch.int16, wide)) != wide:
            most = torch.iinfo(form).max
            build.memory.append(torch.from_numpy(build.rng.integers(-most, most + 1, numel)).to(build.device, form))
        masters.put(index, moderate(wide) if form == wide else build.memory[-1], origin)
        form = build.pick(torch.uint8, torch.uint8, torch.bfloat16, wide) if wide == torch.float32 else wide
        for k, table in enumerate(state):
            moment = moderate(wide if form == torch.uint8 else form)
            moment = moment.abs_() if k in rule.unsigned else moment
            if form == torch.uint8:
                build.memory.append(torch.zeros(compact.coded_bytes(numel), dtype=form, device=build.device))
                compact.encode_into(build.memory[-1], moment, k not in rule.unsigned)
            table.put(index, build.memory[-1] if form == torch.uint8 else moment, origin)
    rows = np.array([row._replace(key=build.rng.integers(compact.KEY_LIMIT)) for row in rows])
    tables, scale = ops.UpdateTables(params, grads, masters, tuple(state)), ops.Scale(3.0, build.pick(1.0, 0.3))
    ops.Update(rule, tables, rows, build.row_of(len(rows)), scale).apply(build.pieces(unit=ops.BLOCK_NUMEL)[0])
    return build.memory


def _shared_options(pick):
    return {"lr": pick(0, 1e-3, 0.3, 2), "weight_decay": pick(0, 0.1), "maximize": pick(False, True)}


def adam(case, device=CPU, update=_update):
    build = Builder(case, device)
    pick, rows = build.pick, []
    for _ in range(4):
        group = {"betas": (pick(0, 0.3, 0.9, 0.95), pick(0, 0.999)), "eps": pick(0, 1e-8, 0.1)}
        group |= _shared_options(pick) | {"decoupled_weight_decay": pick(False, True)}
        rows.append(ops.ADAM.coefficients(group, pick(1, 70)))
    return update(ops.ADAM, build, rows)


def sgd(case, device=CPU, update=_update):
    build = Builder(case, device)
    pick, rows = build.pick, []
    for _ in range(4):
        momentum = {"momentum": pick(0, 0.9, 0.5), "dampening": pick(0, 0.2), "nesterov": pick(False, True)}
        rows.append(ops.SGD.coefficients(_shared_options(pick) | momentum, pick(2, 70, 1)))
    return update(ops.SGD, build, rows)


def compact_adam(case, device=CPU):
    return adam(case, device, _compact_update)


def compact_sgd(case, device=CPU):
    return sgd(case, device, _compact_update)


SCENARIOS = [pack, unpack, moves, ordered_sum, sum_squares, adam, sgd, compact_adam, compact_sgd]


def check_conversions(dtype, device=CPU):
    """Widen every 16-bit value, and round the floats at and beside every tie."""
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = torch.empty(len(every), device=device)
    ops.pack(table_of(every.to(device), device=device), whole_pieces(len(every)), wide, int64s([0]))
    assert_same_bits([wide], [every.float()])

    finite = every[every.isfinite()].double().sort().values
    overflow = finite[-1:] + (finite[-1] - finite[-2]) / 2
    ties = torch.cat([(finite[1:] + finite[:-1]) / 2, overflow, -overflow]).float()
    values = torch.cat([(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)] + [every.float()])
    # -0.0 + value is the value, whatever its sign.
    param, master = torch.full_like(values, -0.0, dtype=dtype, device=device), torch.zeros_like(values, device=device)
    *tables, velocities = (table_of(tensor, device=device) for tensor in (param, -values.to(device), master, None))
    rows = np.array([row_for(torch.optim.SGD, lr=1)])
    update = ops.Update(ops.SGD, ops.UpdateTables(*tables, (velocities,)), rows, int64s([0]), UNSCALED)
    update.apply(whole_pieces(len(values)))
    assert_same_bits([master, param], [values, values.to(dtype)])
