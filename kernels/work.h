// Pieces that have been checked, and running the kernels on them. Running needs no GIL.
#pragma once

#include "arguments.h"
#include "runtime.h"
#include "streaming.h"

namespace zerorng {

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

// Threads get equal numbers of blocks, so a large piece is shared out and no block is split.
template <class Job>
class Work {
  public:
    void add(const Job& job, int64_t numel) {
        entries.push_back({job, numel, blocks});
        blocks += (numel + kBlockNumel - 1) / kBlockNumel;
    }

    // Calls body(job, first element, count, the thread's RowSum) until every element has been visited.
    template <class Body>
    void run(int threads, const Body& body) const {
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
inline uint64_t* square_row(const Piece& piece, const SquareRows& squares, const Indices& row_of) {
    const int64_t row = !squares ? -1 : row_of ? row_of.at(piece.index) : 0;
    if (row < 0) return nullptr;
    if (piece.start % kBlockNumel) refuse("Squares need pieces that start on a block, not at ", piece.start, ".");
    return squares.at(row);
}

// One piece of an ordered sum. `offset` is its place in each row.
struct Sum {
    Span shard, own;
    int64_t offset;
    bool fresh;
    uint64_t* square_row;
};

// Where sums go, as `_ops.Sums` passes it.
struct SumTarget {
    Table shards{"shards"};
    Array<const uint8_t> fresh{"fresh"};
    SquareRows squares{"squares"};
    Indices row_of{"row_of"};

    static int parse(PyObject* tuple, void* target) {
        SumTarget& to = *static_cast<SumTarget*>(target);
        return PyArg_ParseTuple(tuple, "O&O&O&O&", to.shards.parse, &to.shards, to.fresh.parse, &to.fresh,
                                to.squares.parse, &to.squares, to.row_of.parse, &to.row_of);
    }

    Sum check(const Piece& piece, Dtype dtype, Span own) const {
        return {shards.require(piece, is_16_bit(dtype) ? Dtype::float32 : dtype), own, piece.offset,
                fresh.at(piece.index) != 0, square_row(piece, squares, row_of)};
    }
};

// Adds `rows` to every piece, in order. An absent row stands for the piece's `own`.
inline void add_in_order(const Work<Sum>& work, const std::vector<Span>& rows, int threads) {
    const auto kernel = active_kernels().ordered_sum;
    work.run(threads, [&](const Sum& job, int64_t from, int64_t numel, RowSum& sum) {
        const auto add = [&](Span to, int64_t done, int64_t count) {
            constexpr int kBatch = 16;  // Rows go a batch at a time, so that no thread allocates.
            Span batch[kBatch];
            auto next = rows.begin();
            for (bool fresh = job.fresh, last = false; !last; fresh = false) {
                int size = 0;
                for (; next < rows.end() && size < kBatch; ++next) {
                    const Span row = *next ? next->from(job.offset) : job.own;
                    if (row) batch[size++] = row.from(from + done);
                }
                last = next == rows.end();
                kernel(to, fresh, batch, size, count, last ? sum.turn_to(job.square_row) : nullptr);
            }
        };
        if (!job.fresh) return add(job.shard.from(from), 0, numel);
        Writer(job.shard.from(from), numel).fill(0, numel, add);
    });
}

// One piece of an update. With no kernel, the piece stays as it is.
struct Change {
    decltype(Rule::update) kernel = nullptr;
    Update update;

    void apply(int64_t from, int64_t numel) const {
        if (kernel) kernel(update, from, from + numel);
    }
};

// One step of an optimizer, as `_ops.Update` passes it. None changes nothing.
class Step {
  public:
    static int parse(PyObject* tuple, void* step) {
        if (tuple == Py_None) return true;
        Step& to = *static_cast<Step*>(step);
        int id;
        PyObject* state;
        if (!PyArg_ParseTuple(tuple, "iO&O&O&O!O&O&dd", &id, Table::parse, &to.params, Table::parse, &to.grads,
                              Table::parse, &to.masters, &PyTuple_Type, &state, to.coefficients.parse, &to.coefficients,
                              to.row_of.parse, &to.row_of, &to.divisor, &to.clip)) {
            return false;
        }
        const Kernels& kernels = active_kernels();
        if (id < 0 || id >= kernels.rule_count || PyTuple_Size(state) != kernels.rules[id].state_count) {
            PyErr_Format(PyExc_ValueError, "There is no rule %d with %zd state tables.", id, PyTuple_Size(state));
            return false;
        }
        to.rule = &kernels.rules[id];
        to.row_count = to.coefficients.size() / to.rule->row_length;
        for (int k = 0; k < to.rule->state_count; ++k) {
            if (!Table::parse(PyTuple_GetItem(state, k), &to.state[k])) return false;
        }
        return true;
    }

    Change check(const Piece& piece) const {
        const int64_t number = row_of ? row_of.at(piece.index) : -1;
        if (number < 0) return {};
        if (number >= row_count) refuse("coefficients has no entry ", number, ": it has ", row_count, ".");
        const double* const row = coefficients.begin() + number * rule->row_length;
        const Span param = params.find(piece);
        if (!param) params.refuse_dtype(piece, Dtype::float32);
        const Dtype dtype = is_16_bit(param.dtype) ? Dtype::float32 : param.dtype;
        Update update{param, grads.require(piece, dtype), {}, {}, row, divisor, clip};
        if (is_16_bit(param.dtype) && !is_remainder((update.master = masters.find(piece)).dtype)) {
            masters.require(piece, dtype);
        }
        const int used = rule->state_used(row);
        const Dtype first = used ? state[0].find(piece).dtype : dtype;
        const Dtype stored = dtype == Dtype::float32 && is_compact(first) ? first : dtype;
        for (int k = 0; k < used; ++k) {
            update.state[k] = state[k].require(piece, stored);
            if (stored == Dtype::uint8) update.base_gap = base_gap(k, piece, update.base_gap);
        }
        update.first_draw = mix(uint32_t(row[rule->row_length - 1]) + uint32_t(piece.index) * 0x9e3779b9u) + piece.start;
        return {rule->update, update};
    }

  private:
    static_assert(kMaxStateCount == 4, "`state` names each table.");

    // It must be the same in all tables.
    int64_t base_gap(int k, const Piece& piece, int64_t earlier) const {
        const Slot& slot = state[k].at(piece.index);
        const int64_t first = piece.start - slot.origin, codes = slot.numel / (kBlockNumel + 2) * kBlockNumel;
        const int64_t gap = codes - first + first / kBlockNumel * 2;
        if (first % kBlockNumel || first + piece.numel > codes || (k && gap != earlier)) {
            refuse("A piece at ", piece.start, " does not fit the blocks of ", state[k].name, "[", piece.index, "].");
        }
        return gap;
    }

    const Rule* rule = nullptr;
    Table params{"params"}, grads{"grads"}, masters{"masters"};
    Table state[kMaxStateCount] = {Table{"state[0]"}, Table{"state[1]"}, Table{"state[2]"}, Table{"state[3]"}};
    Array<const double> coefficients{"coefficients"};
    Indices row_of{"row_of"};
    int64_t row_count = 0;
    double divisor = 1, clip = 1;
};

}  // namespace zerorng
