// The fused updates. spans.cpp includes this once an instruction set, after sum_loops.h.
// A rule takes one vector of weights and gradients, updates its state, and returns the new weights.

template <class T>
struct Adam {
    using Row = AdamRow<T>;

    template <class L, class V>
    static V apply(const Row& row, V weight, V grad, T* first, T* second, int64_t i) {
        const V old_mean = L::load(first + i), gap = grad - old_mean;
        const V mean = row.blend < T(0.5) ? old_mean + gap * row.blend : grad + gap * (row.blend - T(1));  // torch.lerp
        const V square = L::load(second + i) * row.beta2 + (grad * row.one_minus_beta2) * grad;
        L::store(first + i, mean);
        L::store(second + i, square);
        if (row.step_size == 0) return weight;
        return weight * row.keep - (mean * row.step_size) / (L::sqrt(square) * row.correction + row.eps);
    }
};

template <class T>
struct Sgd {
    using Row = SgdRow<T>;

    template <class L, class V>
    static V apply(const Row& row, V weight, V grad, T* first, T*, int64_t i) {
        if (first) {
            V velocity = grad;
            if (row.first_step == 0) velocity = L::load(first + i) * row.momentum + grad * row.one_minus_dampening;
            L::store(first + i, velocity);
            grad = row.nesterov != 0 ? grad + velocity * row.momentum : velocity;
        }
        return row.lr == 0 ? weight : weight - grad * row.lr;
    }
};

// `row` comes by value, so that the compiler knows that no store changes it.
template <class Rule, class L, class T, class Stored>
inline int64_t update_vectors(const Update& update, const typename Rule::Row row, int64_t i, int64_t end) {
    using V = typename L::Vector;
    Stored* const param = update.param.as<Stored>();
    const T* const grads = update.grad.as<T>();
    T *const master = update.master.as<T>(), *const first = update.first.as<T>(), *const second = update.second.as<T>();
    const T divisor = T(update.divisor), factor = T(update.clip) * row.sign;
    for (; i + L::kWidth <= end; i += L::kWidth) {
        V weight = L::load(param + i);
        if constexpr (!std::is_same_v<T, Stored>) {
            const V precise = L::load(master + i);
            weight = L::if_same_bits(L::rounded(precise, Stored{}), weight, precise);
        }
        V grad = (L::load(grads + i) / divisor) * factor;
        if (row.l2 != 0) grad = grad + weight * row.l2;
        weight = Rule::template apply<L>(row, weight, grad, first, second, i);
        if constexpr (!std::is_same_v<T, Stored>) L::store(master + i, weight);
        L::store(param + i, weight);
    }
    return i;
}

template <template <class> class Rule, class T, class Stored>
void update_span(const Update& update, int64_t numel) {
    T values[sizeof(typename Rule<T>::Row) / sizeof(T)];
    for (size_t k = 0; k < sizeof values / sizeof(T); ++k) values[k] = T(update.coefficients[k]);
    typename Rule<T>::Row row;
    std::memcpy(&row, values, sizeof row);
    const int64_t done = update_vectors<Rule<T>, LanesOf<T>, T, Stored>(update, row, 0, numel);
    update_vectors<Rule<T>, Scalar<T>, T, Stored>(update, row, done, numel);
}

template <template <class> class Rule>
void update(const Update& spans, int64_t numel) {
    switch (spans.param.dtype) {
        case Dtype::float16: return update_span<Rule, float, Half>(spans, numel);
        case Dtype::bfloat16: return update_span<Rule, float, BFloat>(spans, numel);
        case Dtype::float32: return update_span<Rule, float, float>(spans, numel);
        default: return update_span<Rule, double, double>(spans, numel);
    }
}

constexpr Kernels kKernels = {copy, ordered_sum, sum_squares, update<Adam>, update<Sgd>};
