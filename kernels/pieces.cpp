// The kernels as Python calls them, on lists of pieces. Each checks every piece before it writes anything, and then
// works without the GIL. zerorng/_ops/kernels.py says what they do.
#include "work.h"

namespace zerorng {
namespace {

template <bool kPack>
bool move(PyObject* args) {
    Table table("table");
    Pieces pieces("pieces");
    Indices segment_starts("segment_starts");
    Buffer buffer;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&(LLL)O&i", table.parse, &table, pieces.parse, &pieces, &buffer.address,
                          &buffer.code, &buffer.numel, segment_starts.parse, &segment_starts, &threads)) {
        return false;
    }
    struct Copy {
        Span to, from;
    };
    Work<Copy> work;
    for (const Piece& piece : pieces) {
        if (piece.numel == 0 || segment_starts.at(piece.segment) < 0) continue;
        const Span flat = buffer.find(piece, segment_starts.at(piece.segment));
        if (kPack) {
            work.add({flat, table.find_as(piece, flat.dtype)}, piece.numel);
        } else if (table.find(piece)) {
            work.add({table.require(piece, flat.dtype), flat}, piece.numel);
        }
    }
    const Unlocked unlocked;
    work.run(threads, [copy = active_kernels().copy](const Copy& job, int64_t from, int64_t numel, RowSum&) {
        copy(job.to.from(from), job.from.from(from), numel);
    });
    return true;
}

bool ordered_sum(PyObject* args) {
    SumTarget target;
    Table own("own");
    Pieces pieces("pieces");
    Indices row_starts("row_starts");
    Buffer buffer;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&(LLL)O&O&i", target.parse, &target, pieces.parse, &pieces, &buffer.address,
                          &buffer.code, &buffer.numel, row_starts.parse, &row_starts, own.parse, &own, &threads)) {
        return false;
    }
    const Span flat{reinterpret_cast<char*>(buffer.address), buffer.dtype()};
    std::vector<Span> rows;
    int64_t last_start = -1;
    bool reads_own = false;
    for (const int64_t start : row_starts) {
        rows.push_back(start < 0 ? Span{} : flat.from(start));
        last_start = std::max(last_start, start);
        reads_own |= start < 0;
    }
    Work<Sum> work;
    for (const Piece& piece : pieces) {
        if (piece.numel == 0) continue;
        if (last_start >= 0) buffer.find(piece, last_start);
        const Span mine = reads_own && own ? own.find_as(piece, flat.dtype) : Span{};
        work.add(target.check(piece, flat.dtype, mine), piece.numel);
    }
    const Unlocked unlocked;
    add_in_order(work, rows, threads);
    return true;
}

bool sum_squares(PyObject* args) {
    Table table("table");
    Pieces pieces("pieces");
    SquareRows squares("squares");
    Indices row_of("row_of");
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&O&O&i", table.parse, &table, pieces.parse, &pieces, squares.parse, &squares,
                          row_of.parse, &row_of, &threads)) {
        return false;
    }
    struct Norm {
        Span values;
        uint64_t* square_row;
    };
    Work<Norm> work;
    for (const Piece& piece : pieces) {
        uint64_t* const row = piece.numel ? square_row(piece, squares, row_of) : nullptr;
        if (const Span values = row ? table.find(piece) : Span{}) work.add({values, row}, piece.numel);
    }
    const auto kernel = active_kernels().sum_squares;
    const Unlocked unlocked;
    work.run(threads, [kernel](const Norm& job, int64_t from, int64_t numel, RowSum& sum) {
        kernel(job.values.from(from), numel, *sum.turn_to(job.square_row));
    });
    return true;
}

bool update(PyObject* args) {
    Step step;
    Pieces pieces("pieces");
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&i", step.parse, &step, pieces.parse, &pieces, &threads)) return false;
    Work<Change> work;
    for (const Piece& piece : pieces) {
        if (const Change change = piece.numel ? step.check(piece) : Change{}; change.kernel) {
            work.add(change, piece.numel);
        }
    }
    const Unlocked unlocked;
    work.run(threads, [](const Change& job, int64_t from, int64_t numel, RowSum&) { job.apply(from, numel); });
    return true;
}

}  // namespace
}  // namespace zerorng

using namespace zerorng;

PyMethodDef piece_methods[] = {
    {"pack", method<move<true>>, METH_VARARGS, "Copy pieces from a table to a buffer."},
    {"unpack", method<move<false>>, METH_VARARGS, "Copy pieces from a buffer to a table."},
    {"ordered_sum", method<ordered_sum>, METH_VARARGS, "Add a buffer's rows to shards, in order."},
    {"sum_squares", method<sum_squares>, METH_VARARGS, "Add the squares of pieces to exact accumulators."},
    {"update", method<update>, METH_VARARGS, "One step of a fused optimizer."},
    {nullptr, nullptr, 0, nullptr},
};
