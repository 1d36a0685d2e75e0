// The loops that copy, add and square. spans.cpp includes this once an instruction set, with `Wide` naming its lanes.
// There are no lambdas here, because compilers disagree on which instruction set those get.

constexpr int64_t kRunNumel = 16 * kBlockNumel;  // Several passes over this many elements find them in the L1 cache.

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
inline double block_sum(const T* block) {
    return Wide::fold(halved_squares<Wide::kDoubles>(block));
}

// Block sums are added a run at a time. Which limbs a sum changes is known late, and that holds up later loads.
template <class T>
inline void add_blocks(const T* values, int64_t numel, ExactSum& squares) {
    for (int64_t i = 0; i < numel;) {
        double sums[kRunNumel / kBlockNumel];
        int count = 0;
        const int64_t end = std::min(i + kRunNumel, numel);
        for (; i + kBlockNumel <= end; i += kBlockNumel) sums[count++] = block_sum(values + i);
        if (i < end) {
            T padded[kBlockNumel] = {};
            std::memcpy(padded, values + i, (end - i) * sizeof(T));
            sums[count++] = block_sum(padded);
            i = end;
        }
        squares.add(sums, count);
    }
}

void sum_squares(Span values, int64_t numel, ExactSum& squares) {
    if (values.dtype == Dtype::float64) return add_blocks(values.as<double>(), numel, squares);
    if (values.dtype == Dtype::float32) return add_blocks(values.as<float>(), numel, squares);
    float widened[kRunNumel];
    for (int64_t i = 0; i < numel; i += kRunNumel) {
        const int64_t count = std::min(kRunNumel, numel - i);
        copy(Span{reinterpret_cast<char*>(widened), Dtype::float32}, values.from(i), count);
        add_blocks(widened, count, squares);
    }
}

template <class L, class T, class... Stored>
inline int64_t add_vectors(T* shard, bool fresh, int64_t i, int64_t end, const Stored*... rows) {
    for (; i + L::kWidth <= end; i += L::kWidth) {
        L::store(shard + i, ((fresh ? L::splat(-0.0) : L::load(shard + i)) + ... + L::load(rows + i)));
    }
    return i;
}

// One pass adds up to two rows, in a loop that is compiled for their types. `typed` are the rows already taken.
template <class T, class... Stored>
inline void add_rows(T* shard, bool fresh, const Span* rows, int64_t count, int64_t i, int64_t end,
                     const Stored*... typed) {
    if constexpr (sizeof...(Stored) < 2) {
        if (count > 0) {
            if constexpr (std::is_same_v<T, float>) {
                if (rows->dtype == Dtype::float16) {
                    return add_rows(shard, fresh, rows + 1, count - 1, i, end, typed..., rows->as<Half>());
                }
                if (rows->dtype == Dtype::bfloat16) {
                    return add_rows(shard, fresh, rows + 1, count - 1, i, end, typed..., rows->as<BFloat>());
                }
            }
            return add_rows(shard, fresh, rows + 1, count - 1, i, end, typed..., rows->as<T>());
        }
    }
    i = add_vectors<LanesOf<T>>(shard, fresh, i, end, typed...);
    add_vectors<Scalar<T>>(shard, fresh, i, end, typed...);
}

template <class T>
inline void sum_span(T* shard, bool fresh, const Span* rows, int64_t row_count, int64_t numel, ExactSum* squares) {
    for (int64_t begin = 0; begin < numel; begin += kRunNumel) {
        const int64_t end = std::min(begin + kRunNumel, numel);
        add_rows(shard, fresh, rows, row_count, begin, end);
        for (int64_t r = 2; r < row_count; r += 2) add_rows(shard, false, rows + r, row_count - r, begin, end);
        if (squares) add_blocks(shard + begin, end - begin, *squares);
    }
}

void ordered_sum(Span shard, bool fresh, const Span* rows, int64_t row_count, int64_t numel, ExactSum* squares) {
    if (shard.dtype == Dtype::float64) return sum_span(shard.as<double>(), fresh, rows, row_count, numel, squares);
    sum_span(shard.as<float>(), fresh, rows, row_count, numel, squares);
}
