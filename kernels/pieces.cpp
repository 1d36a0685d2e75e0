// The kernels as Python calls them, on lists of pieces. Each checks every piece before it writes anything, and then
// works without the GIL. zerorng/_ops/kernels.py says what they do.
#include "arguments.h"
#include "runtime.h"

namespace zerorng {
namespace {

constexpr int64_t kBlocksPerThread = 2048;  // Enough work to repay starting a thread.

using Pieces = Array<const Piece>;
using Indices = Array<const int64_t>;
using SquareRows = Array<uint64_t[ExactSum::kWords]>;

// One thread's sum of squares, which moves to its shared row when the thread turns to another row or ends.
class RowSum {
  public:
    ~RowSum() { turn_to(nullptr); }
    ExactSum* turn_to(uint64_t* next) {
        if (row && row != next) sum.flush(row);
        row = next;
        return row ? &sum : nullptr;
    }

  private:
    ExactSum sum;
    uint64_t* row = nullptr;
};

// Checked pieces. Threads get equal numbers of blocks, so a large piece is shared out and no block is split.
template <class Job>
class Work {
  public:
    explicit Work(const Pieces& pieces) { entries.reserve(pieces.size()); }

    void add(const Job& job, int64_t numel) {
        entries.push_back({job, numel, blocks});
        blocks += (numel + kBlockNumel - 1) / kBlockNumel;
    }

    // Calls body(job, first element, count, the thread's RowSum) until every element has been visited.
    template <class Body>
    void run(int threads, const Body& body) const {
        struct Unlocked {
            PyThreadState* state = PyEval_SaveThread();
            ~Unlocked() noexcept(false) { PyEval_RestoreThread(state); }  // At exit this ends a daemon thread.
        } unlocked;
        parallel_for(blocks, kBlocksPerThread, threads, [&](int64_t begin, int64_t end) {
            RowSum squares;
            const auto starts_by_begin = [begin](const Entry& entry) { return entry.first_block <= begin; };
            auto entry = std::partition_point(entries.begin(), entries.end(), starts_by_begin) - 1;
            for (; entry < entries.end() && entry->first_block < end; ++entry) {
                const int64_t from = std::max<int64_t>(begin - entry->first_block, 0) * kBlockNumel;
                const int64_t to = std::min((end - entry->first_block) * kBlockNumel, entry->numel);
                body(entry->job, from, to - from, squares);
            }
        });
    }

  private:
    struct Entry {
        Job job;
        int64_t numel, first_block;
    };
    std::vector<Entry> entries;
    int64_t blocks = 0;
};

// The row that takes the piece's squares, or null.
uint64_t* square_row(const Piece& piece, const SquareRows& squares, const Indices& row_of) {
    const int64_t row = !squares ? -1 : row_of ? row_of.at(piece.index) : 0;
    if (row < 0) return nullptr;
    if (piece.start % kBlockNumel) refuse("Squares need pieces that start on a block, not at ", piece.start, ".");
    return squares.at(row);
}

template <bool kPack>
bool move(PyObject* args) {
    Table table("table");
    Pieces pieces("pieces");
    Indices lane_starts("lane_starts");
    Buffer buffer;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&(LLL)O&i", table.parse, &table, pieces.parse, &pieces, &buffer.address,
                          &buffer.code, &buffer.numel, lane_starts.parse, &lane_starts, &threads)) {
        return false;
    }
    struct Copy {
        Span to, from;
    };
    Work<Copy> work(pieces);
    for (const Piece& piece : pieces) {
        if (piece.numel == 0 || lane_starts.at(piece.lane) < 0) continue;
        const Span flat = buffer.find(piece, lane_starts.at(piece.lane));
        if (kPack) {
            work.add({flat, table.find_as(piece, flat.dtype)}, piece.numel);
        } else if (table.find(piece)) {
            work.add({table.require(piece, flat.dtype), flat}, piece.numel);
        }
    }
    work.run(threads, [copy = active_kernels().copy](const Copy& job, int64_t from, int64_t numel, RowSum&) {
        copy(job.to.from(from), job.from.from(from), numel);
    });
    return true;
}

bool ordered_sum(PyObject* args) {
    Table shards("shards"), own("own");
    Pieces pieces("pieces");
    Indices row_starts("row_starts"), row_of("row_of");
    Array<const uint8_t> fresh("fresh");
    SquareRows squares("squares");
    Buffer buffer;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&(LLL)O&O&O&O&O&i", shards.parse, &shards, pieces.parse, &pieces, &buffer.address,
                          &buffer.code, &buffer.numel, row_starts.parse, &row_starts, fresh.parse, &fresh, own.parse,
                          &own, squares.parse, &squares, row_of.parse, &row_of, &threads)) {
        return false;
    }
    if (is_16_bit(buffer.dtype())) refuse("The buffer holds ", buffer.dtype(), " where float32 or float64 is needed.");
    struct Sum {
        Span shard, own;
        int64_t offset;
        bool fresh;
        uint64_t* square_row;
    };
    int64_t last_start = -1;
    bool reads_own = false;
    for (const int64_t start : row_starts) {
        last_start = std::max(last_start, start);
        reads_own |= start < 0;
    }
    Work<Sum> work(pieces);
    for (const Piece& piece : pieces) {
        if (piece.numel == 0) continue;
        if (last_start >= 0) buffer.find(piece, last_start);
        const Span mine = reads_own && own ? own.find_as(piece, buffer.dtype()) : Span{};
        work.add({shards.require(piece, buffer.dtype()), mine, piece.offset, fresh.at(piece.index) != 0,
                  square_row(piece, squares, row_of)},
                 piece.numel);
    }
    const Span flat{reinterpret_cast<char*>(buffer.address), buffer.dtype()};
    const auto kernel = active_kernels().ordered_sum;
    work.run(threads, [&](const Sum& job, int64_t from, int64_t numel, RowSum& sum) {
        // Rows go a batch at a time, in order, so that no thread allocates.
        constexpr int kBatch = 16;
        Span rows[kBatch];
        const int64_t* start = row_starts.begin();
        for (bool fresh = job.fresh, last = false; !last; fresh = false) {
            int count = 0;
            for (; start < row_starts.end() && count < kBatch; ++start) {
                const Span row = *start < 0 ? job.own : flat.from(*start + job.offset);
                if (row) rows[count++] = row.from(from);
            }
            last = start == row_starts.end();
            kernel(job.shard.from(from), fresh, rows, count, numel, last ? sum.turn_to(job.square_row) : nullptr);
        }
    });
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
    Work<Norm> work(pieces);
    for (const Piece& piece : pieces) {
        uint64_t* const row = piece.numel ? square_row(piece, squares, row_of) : nullptr;
        if (const Span values = row ? table.find(piece) : Span{}) work.add({values, row}, piece.numel);
    }
    const auto kernel = active_kernels().sum_squares;
    work.run(threads, [kernel](const Norm& job, int64_t from, int64_t numel, RowSum& sum) {
        kernel(job.values.from(from), numel, *sum.turn_to(job.square_row));
    });
    return true;
}

// Adam has two moments. SGD has one unless its momentum is 0.
int moments(const AdamRow<double>&) { return 2; }
int moments(const SgdRow<double>& row) { return row.momentum != 0; }

template <class Row, auto Kernels::*kKernel>
bool update(PyObject* args) {
    Table params("params"), grads("grads"), masters("masters"), first("first"), second("second");
    Pieces pieces("pieces");
    Array<const Row> coefficients("coefficients");
    Indices row_of("row_of");
    double divisor, clip;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&O&ddi", params.parse, &params, grads.parse, &grads, masters.parse,
                          &masters, first.parse, &first, second.parse, &second, pieces.parse, &pieces,
                          coefficients.parse, &coefficients, row_of.parse, &row_of, &divisor, &clip, &threads)) {
        return false;
    }
    Work<Update> work(pieces);
    for (const Piece& piece : pieces) {
        if (piece.numel == 0 || row_of.at(piece.index) < 0) continue;
        const Row& row = coefficients.at(row_of.at(piece.index));
        const Span param = params.find(piece);
        if (!param) params.refuse_dtype(piece, Dtype::float32);
        const Dtype dtype = is_16_bit(param.dtype) ? Dtype::float32 : param.dtype;
        work.add({param, grads.require(piece, dtype), is_16_bit(param.dtype) ? masters.require(piece, dtype) : Span{},
                  moments(row) > 0 ? first.require(piece, dtype) : Span{},
                  moments(row) > 1 ? second.require(piece, dtype) : Span{}, reinterpret_cast<const double*>(&row),
                  divisor, clip},
                 piece.numel);
    }
    work.run(threads, [kernel = active_kernels().*kKernel](Update job, int64_t from, int64_t numel, RowSum&) {
        for (Span* span : {&job.param, &job.grad, &job.master, &job.first, &job.second}) *span = span->from(from);
        kernel(job, numel);
    });
    return true;
}

template <bool (*kFunction)(PyObject*)>
PyObject* method(PyObject*, PyObject* args) {
    try {
        if (kFunction(args)) Py_RETURN_NONE;
    } catch (const Refusal& refusal) {
        PyErr_SetString(PyExc_ValueError, refusal.message.c_str());
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    }
    return nullptr;
}

}  // namespace
}  // namespace zerorng

using namespace zerorng;

PyMethodDef piece_methods[] = {
    {"pack", method<move<true>>, METH_VARARGS, "Copy pieces from a table to a buffer."},
    {"unpack", method<move<false>>, METH_VARARGS, "Copy pieces from a buffer to a table."},
    {"ordered_sum", method<ordered_sum>, METH_VARARGS, "Add a buffer's rows to shards, in order."},
    {"sum_squares", method<sum_squares>, METH_VARARGS, "Add the squares of pieces to exact accumulators."},
    {"adam", method<update<AdamRow<double>, &Kernels::adam>>, METH_VARARGS, "The fused Adam and AdamW update."},
    {"sgd", method<update<SgdRow<double>, &Kernels::sgd>>, METH_VARARGS, "The fused SGD update."},
    {nullptr, nullptr, 0, nullptr},
};
