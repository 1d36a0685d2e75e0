// The loops that copy, add and square. spans.cpp includes this once an instruction set, with `Wide` naming its lanes.
// There are no lambdas here, because compilers disagree on which instruction set those get.

template <class T>
using LanesOf = std::conditional_t<std::is_same_v<T, float>, Wide, Scalar<T>>;

template <class Narrow>
inline void widen_span(float* to, const Narrow* from, int64_t numel) {
    int64_t i = 0;
    for (; i + Wide::kWidth <= numel; i += Wide::kWidth) Wide::store(to + i, Wide::load(from + i));
    for (; i < numel; ++i) to[i] = widen(from[i]);
}

void copy(Span to, Span from, int64_t numel) {
    if (from.dtype == to.dtype) {
        std::memmove(to.data, from.data, numel * itemsize(to.dtype));
    } else if (from.dtype == Dtype::float16) {
        widen_span(to.as<float>(), from.as<Half>(), numel);
    } else if (from.dtype == Dtype::bfloat16) {
        widen_span(to.as<float>(), from.as<BFloat>(), numel);
    } else if (to.dtype == Dtype::float64) {
        std::fill_n(to.as<double>(), numel, -0.0);
    } else if (to.dtype == Dtype::float32) {
        std::fill_n(to.as<float>(), numel, -0.0f);
    } else {
        std::fill_n(to.as<uint16_t>(), numel, uint16_t{0x8000});
    }
}

// A block's squares are added by halves: element i to i + 64, those sums i to i + 32, and so on. This gives the sums
// that are left when `kLeft` remain. The order is the same for any vector width, and suits a GPU too.
template <int kLeft, class T>
__attribute__((always_inline)) inline Wide::Doubles halved_squares(const T* block) {
    if constexpr (kLeft == kBlockNumel) {
        const Wide::Doubles values = Wide::load_doubles(block);
        return values * values;
    } else {
        return halved_squares<2 * kLeft>(block) + halved_squares<2 * kLeft>(block + kLeft);
    }
}

template <class T>
inline void add_block(const T* block, ExactSum& squares) {
    squares.add(Wide::fold(halved_squares<Wide::kDoubles>(block)));
}

template <class T>
inline void add_blocks(const T* values, int64_t numel, ExactSum& squares) {
    int64_t i = 0;
    for (; i + kBlockNumel <= numel; i += kBlockNumel) add_block(values + i, squares);
    if (i < numel) {
        T padded[kBlockNumel] = {};
        std::memcpy(padded, values + i, (numel - i) * sizeof(T));
        add_block(padded, squares);
    }
}

void sum_squares(Span values, int64_t numel, ExactSum& squares) {
    if (values.dtype == Dtype::float64) return add_blocks(values.as<double>(), numel, squares);
    if (values.dtype == Dtype::float32) return add_blocks(values.as<float>(), numel, squares);
    float widened[4 * kBlockNumel];
    for (int64_t i = 0; i < numel; i += 4 * kBlockNumel) {
        const int64_t count = std::min(4 * kBlockNumel, numel - i);
        copy(Span{reinterpret_cast<char*>(widened), Dtype::float32}, values.from(i), count);
        add_blocks(widened, count, squares);
    }
}

template <class L, int kVectors, class Stored>
__attribute__((always_inline)) inline void add_row(typename L::Vector* sums, const Stored* row) {
    for (int v = 0; v < kVectors; ++v) sums[v] = sums[v] + L::load(row + v * L::kWidth);
}

// Sums kVectors vectors at a time, in registers, from element `i` for as long as they fit before `end`.
template <class L, int kVectors, class T>
inline int64_t sum_vectors(T* shard, bool fresh, const Span* rows, int64_t row_count, int64_t i, int64_t end) {
    for (; i + kVectors * L::kWidth <= end; i += kVectors * L::kWidth) {
        typename L::Vector sums[kVectors];
        for (int v = 0; v < kVectors; ++v) sums[v] = fresh ? L::splat(-0.0) : L::load(shard + i + v * L::kWidth);
        for (const Span* row = rows; row < rows + row_count; ++row) {
            if (!is_16_bit(row->dtype)) {
                add_row<L, kVectors>(sums, row->as<T>() + i);
            } else if (row->dtype == Dtype::bfloat16) {
                add_row<L, kVectors>(sums, row->as<BFloat>() + i);
            } else {
                add_row<L, kVectors>(sums, row->as<Half>() + i);
            }
        }
        for (int v = 0; v < kVectors; ++v) L::store(shard + i + v * L::kWidth, sums[v]);
    }
    return i;
}

template <class T>
inline void sum_span(T* shard, bool fresh, const Span* rows, int64_t row_count, int64_t numel, ExactSum* squares) {
    for (int64_t begin = 0; begin < numel; begin += kBlockNumel) {
        const int64_t end = std::min(begin + kBlockNumel, numel);
        int64_t i = sum_vectors<LanesOf<T>, 8>(shard, fresh, rows, row_count, begin, end);
        i = sum_vectors<LanesOf<T>, 1>(shard, fresh, rows, row_count, i, end);
        sum_vectors<Scalar<T>, 1>(shard, fresh, rows, row_count, i, end);
        if (squares) add_blocks(shard + begin, end - begin, *squares);
    }
}

void ordered_sum(Span shard, bool fresh, const Span* rows, int64_t row_count, int64_t numel, ExactSum* squares) {
    if (shard.dtype == Dtype::float64) return sum_span(shard.as<double>(), fresh, rows, row_count, numel, squares);
    sum_span(shard.as<float>(), fresh, rows, row_count, numel, squares);
}
