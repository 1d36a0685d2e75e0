// The arithmetic kernels, as functions of spans of memory that the caller has checked. Nothing here needs Python.
// zerorng/_ops/reference.py defines their results: every instruction set gives its bits, apart from a NaN's payload.
#pragma once

#include <cstdint>
#include <cstring>

namespace zerorng {

constexpr int64_t kBlockNumel = 128;
constexpr int64_t kLineBytes = 64;  // LINE_BYTES in zerorng/_ops/memory.py.
constexpr int kMaxStateCount = 4;   // MAX_STATE_COUNT in zerorng/_ops/rules.py.

// The codes of zerorng/_ops/tables.py. Integers are compact state: see zerorng/_ops/compact.py.
enum class Dtype : int64_t { none, float16, bfloat16, float32, float64, int16, int8, uint8 };

constexpr int64_t itemsize(Dtype dtype) {
    return dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : dtype >= Dtype::int8 ? 1 : 2;
}
constexpr bool is_remainder(Dtype master) { return master == Dtype::int16 || master == Dtype::int8; }
constexpr bool is_compact(Dtype state) { return state == Dtype::bfloat16 || state == Dtype::uint8; }
constexpr bool is_16_bit(Dtype dtype) { return dtype == Dtype::float16 || dtype == Dtype::bfloat16; }

// A stretch of memory, as its first element. Its length travels beside it. Without a dtype it is absent.
struct Span {
    char* data = nullptr;
    Dtype dtype = Dtype::none;

    explicit operator bool() const { return dtype != Dtype::none; }
    Span from(int64_t element) const { return *this ? Span{data + element * itemsize(dtype), dtype} : *this; }
    template <class T>
    T* as() const { return reinterpret_cast<T*>(data); }
};

template <class To, class From>
inline To bit_cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

// Adds non-negative doubles without rounding. Limb k counts units of 2**(32 k - 1074); its upper half takes the
// carries of up to 2**32 additions. Two more words count infinities and NaNs.
struct ExactSum {
    static constexpr int kLimbs = 66, kInf = kLimbs, kNan = kLimbs + 1, kWords = kLimbs + 2;
    uint64_t words[kWords] = {};

    void add(const double* values, int count) {
        // Neighbouring values mostly fall on the same three limbs, so those are kept in registers.
        uint64_t limb = 0, low = 0, middle = 0, high = 0;
        const auto spill = [&] {
            words[limb] += low, words[limb + 1] += middle, words[limb + 2] += high;
            low = middle = high = 0;
        };
        for (int i = 0; i < count; ++i) {
            const uint64_t bits = bit_cast<uint64_t>(values[i]), exponent = bits >> 52 & 0x7ff;
            if (exponent == 0x7ff) {
                ++words[bits << 12 ? kNan : kInf];
                continue;
            }
            const uint64_t position = exponent ? exponent - 1 : 0, shift = position % 32;
            const uint64_t mantissa = bits - (position << 52), upper = mantissa >> (32 - shift);
            if (position / 32 != limb) spill(), limb = position / 32;
            low += uint32_t(mantissa << shift), middle += uint32_t(upper), high += upper >> 32;
        }
        spill();
    }

    // Moves the sum into a row that other threads may be adding to.
    void flush(uint64_t* row) {
        for (int word = 0; word < kWords; ++word) {
            if (words[word]) __atomic_fetch_add(row + word, words[word], __ATOMIC_RELAXED);
            words[word] = 0;
        }
    }
};

// One piece of an update. `master` is absent unless `param` has 16 bits, and so is the state that the rule doesn't use.
// The others are float64 if `param` is, else float32. In place of that, `master` may be a remainder, and `state` compact.
struct Update {
    Span param, grad, master, state[kMaxStateCount];
    const double* coefficients;
    double divisor, clip;
    int64_t base_gap = 0;    // For coded state: the bytes from the first code to the first base.
    uint32_t first_draw = 0;  // What `mix` makes the first element's noise from.
};

// Chris Wellons's lowbias32.
inline uint32_t mix(uint32_t word) {
    word = (word ^ word >> 16) * 0x7feb352du;
    word = (word ^ word >> 15) * 0x846ca68bu;
    return word ^ word >> 16;
}

// A fused optimizer, as one instruction set runs it. zerorng/_ops/rules.py explains the fields.
struct Rule {
    const char* name;
    int row_length, state_count;
    int (*state_used)(const double* coefficients);
    void (*update)(const Update& update, int64_t begin, int64_t end);
};

struct Kernels {
    // `to` has the dtype of `from`, or is float32 where that has 16 bits. An absent `from` is read as -0.0.
    void (*copy)(Span to, Span from, int64_t numel);
    // Adds `rows` to `shard` in order. They have its dtype, or 16 bits if that is float32. `squares` may be null.
    void (*ordered_sum)(Span shard, bool fresh, const Span* rows, int64_t row_count, int64_t numel, ExactSum* squares);
    void (*sum_squares)(Span values, int64_t numel, ExactSum& squares);
    const Rule* rules;  // A rule's id is its place here.
    int rule_count;
};

const Kernels& active_kernels();

}  // namespace zerorng
