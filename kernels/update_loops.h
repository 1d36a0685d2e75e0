// The fused updates. spans.cpp includes this once an instruction set, after the other loops.

// One vector of each of a rule's state tables.
template <class L, class T>
class State {
  public:
    explicit State(const Update& update) {
        for (int k = 0; k < kMaxStateCount; ++k) tables[k] = update.state[k].as<T>();
    }

    bool has(int k) const { return tables[k]; }
    typename L::Vector load(int k) const { return L::load(tables[k] + element); }
    void store(int k, typename L::Vector values) const { L::store(tables[k] + element, values); }

    int64_t element = 0;

  private:
    T* tables[kMaxStateCount];
};

// A rule is a struct of its coefficients, in the order of its row in zerorng/_ops/rules.py. `step` takes one vector of
// weights, and of gradients (already scaled, signed and decayed). It updates the state, and returns the new weights.

template <class T>
struct Adam {
    T sign, l2, keep, blend, beta2, one_minus_beta2, correction, eps, step_size, key;

    static constexpr int kStateCount = 2;
    static bool is_signed(int k) { return k == 0; }
    int state_used() const { return kStateCount; }

    template <class L, class V>
    V step(V weight, V grad, const State<L, T>& state) const {
        const V old_mean = state.load(0), gap = grad - old_mean;
        const V mean = blend < T(0.5) ? old_mean + gap * blend : grad + gap * (blend - T(1));  // torch.lerp
        const V square = state.load(1) * beta2 + (grad * one_minus_beta2) * grad;
        state.store(0, mean);
        state.store(1, square);
        if (step_size == 0) return weight;
        return weight * keep - (mean * step_size) / (L::sqrt(square) * correction + eps);
    }
};

template <class T>
struct Sgd {
    T sign, l2, momentum, one_minus_dampening, nesterov, first_step, lr, key;

    static constexpr int kStateCount = 1;
    static bool is_signed(int) { return true; }
    int state_used() const { return momentum != 0; }

    template <class L, class V>
    V step(V weight, V grad, const State<L, T>& state) const {
        if (state.has(0)) {
            V velocity = grad;
            if (first_step == 0) velocity = state.load(0) * momentum + grad * one_minus_dampening;
            state.store(0, velocity);
            grad = nesterov != 0 ? grad + velocity * momentum : velocity;
        }
        return lr == 0 ? weight : weight - grad * lr;
    }
};

// Rounds each coefficient once, to T.
template <template <class> class Row, class T>
inline Row<T> read_row(const double* coefficients) {
    T values[sizeof(Row<T>) / sizeof(T)];
    for (size_t k = 0; k < sizeof values / sizeof(T); ++k) values[k] = T(coefficients[k]);
    Row<T> row;
    std::memcpy(&row, values, sizeof row);
    return row;
}

// `row` comes by value, so that the compiler knows that no store changes it.
template <class L, class T, class Stored, class Row>
inline int64_t update_vectors(const Update& update, const Row row, int64_t i, int64_t end) {
    using V = typename L::Vector;
    Stored* const param = update.param.as<Stored>();
    const T* const grads = update.grad.as<T>();
    T* const master = update.master.as<T>();
    State<L, T> state(update);
    const T divisor = T(update.divisor), factor = T(update.clip) * row.sign;
    for (const int64_t last = end - L::kWidth; i <= last; i += L::kWidth) {
        V weight = L::load(param + i);
        if constexpr (!std::is_same_v<T, Stored>) {
            const V precise = L::load(master + i);
            weight = L::if_same_bits(L::rounded(precise, Stored{}), weight, precise);
        }
        V grad = (L::load(grads + i) / divisor) * factor;
        if (row.l2 != 0) grad = grad + weight * row.l2;
        state.element = i;
        weight = row.step(weight, grad, state);
        if constexpr (!std::is_same_v<T, Stored>) L::store(master + i, weight);
        L::store(param + i, weight);
    }
    return i;
}

template <template <class> class Row, class T, class Stored>
void update_as(const Update& update, int64_t begin, int64_t end) {
    const Row<T> row = read_row<Row, T>(update.coefficients);
    const int64_t done = update_vectors<LanesOf<T>, T, Stored>(update, row, begin, end);
    update_vectors<Scalar<T>, T, Stored>(update, row, done, end);
}

// Each tile is widened to float32 in the L1 cache, updated as any other, and narrowed again. `Rest` is a remainder's
// type, or void.
template <template <class> class Row, class Stored, class Rest>
void update_compact(const Update& update, int64_t begin, int64_t end) {
    constexpr int kStateCount = Row<float>::kStateCount;
    Tile masters, moments[kStateCount];
    Noise noise;
    for (int64_t i = begin; i < end; i += kCompactNumel) {
        const int count = int(std::min<int64_t>(kCompactNumel, end - i));
        Update wide = update;
        wide.param = update.param.from(i), wide.grad = update.grad.from(i), wide.master = update.master.from(i);
        int16_t* bases[kStateCount] = {};
        noise.draw(update.first_draw + uint32_t(i), count);
        for (int k = 0; k < kStateCount; ++k) {
            wide.state[k] = update.state[k].from(i);
            if (!is_compact(wide.state[k].dtype)) continue;
            bases[k] = reinterpret_cast<int16_t*>(update.state[k].data + update.base_gap) + i / kBlockNumel;
            load_moment(moments[k], wide.state[k], bases[k], Row<float>::is_signed(k), count);
            wide.state[k] = moments[k].span();
        }
        if constexpr (std::is_void_v<Rest>) {
            update_as<Row, float, Stored>(wide, 0, count);
        } else {
            Stored* const weights = wide.param.as<Stored>();
            Masters<Stored, Rest>::load(masters, weights, wide.master.as<Rest>(), count);
            wide.param = masters.span();
            update_as<Row, float, float>(wide, 0, count);
            Masters<Stored, Rest>::store(weights, wide.master.as<Rest>(), masters, noise, count);
        }
        for (int k = 0; k < kStateCount; ++k) {
            if (!bases[k]) continue;
            store_moment(update.state[k].from(i), bases[k], moments[k], noise.of_table(k), Row<float>::is_signed(k),
                         count);
        }
    }
}

template <template <class> class Row, class Stored>
void update_single(const Update& update, int64_t begin, int64_t end) {
    if constexpr (!std::is_same_v<Stored, float>) {
        if (update.master.dtype == Dtype::int16) return update_compact<Row, Stored, int16_t>(update, begin, end);
        if (update.master.dtype == Dtype::int8) return update_compact<Row, Stored, int8_t>(update, begin, end);
    }
    if (is_compact(update.state[0].dtype)) return update_compact<Row, Stored, void>(update, begin, end);
    update_as<Row, float, Stored>(update, begin, end);
}

template <template <class> class Row>
void update_piece(const Update& update, int64_t begin, int64_t end) {
    switch (update.param.dtype) {
        case Dtype::float16: return update_single<Row, Half>(update, begin, end);
        case Dtype::bfloat16: return update_single<Row, BFloat>(update, begin, end);
        case Dtype::float32: return update_single<Row, float>(update, begin, end);
        default: return update_as<Row, double, double>(update, begin, end);
    }
}

template <template <class> class Row>
int state_used(const double* coefficients) {
    return read_row<Row, double>(coefficients).state_used();
}

template <template <class> class Row>
constexpr Rule rule(const char* name) {
    constexpr int kLength = sizeof(Row<double>) / sizeof(double), kStateCount = Row<double>::kStateCount;
    static_assert(kStateCount <= kMaxStateCount);
    return {name, kLength, kStateCount, state_used<Row>, update_piece<Row>};
}

// In the order of RULES in zerorng/_ops/rules.py.
constexpr Rule kRules[] = {
    rule<Adam>("adam"),
    rule<Sgd>("sgd"),
};

constexpr Kernels kKernels = {copy, ordered_sum, sum_squares, kRules, int(std::size(kRules))};
