// Between compact state and float32, a tile at a time. zerorng/_ops/compact.py defines the formats.
// spans.cpp includes this once an instruction set. The loops have no branches, so that compilers vectorise them.

constexpr int kCompactNumel = 4 * kBlockNumel;

// Floats are handled as their bits. Sums that may wrap around are unsigned.
struct alignas(kLineBytes) Tile {
    int32_t bits[kCompactNumel];

    float* floats() { return reinterpret_cast<float*>(bits); }
    Span span() { return {reinterpret_cast<char*>(bits), Dtype::float32}; }
};

struct alignas(kLineBytes) Noise {
    uint16_t high[kCompactNumel], low[kCompactNumel];

    void draw(uint32_t first, int count) {
        for (int i = 0; i < count; ++i) {
            const uint32_t word = mix(first + i);
            high[i] = word >> 16, low[i] = word;
        }
    }
    const uint16_t* of_table(int k) const { return k % 2 ? low : high; }
};

inline int32_t magnitude(int32_t bits) {
    const int32_t rest = bits & 0x7fffffff;
    return rest < 0x7fc00000 ? rest : 0x7fc00000;
}

inline void to_bfloat16(uint16_t* __restrict to, const Tile& values, const uint16_t* noise, int count) {
    for (int i = 0; i < count; ++i) {
        to[i] = (values.bits[i] >> 16 & 0x8000) | (magnitude(values.bits[i]) + noise[i]) >> 16;
    }
}

template <bool kSigned>
inline void decode(int32_t* __restrict to, const uint8_t* __restrict codes, uint16_t base, int count) {
    for (int i = 0; i < count; ++i) {
        const uint16_t code = codes[i], level = kSigned ? code & 127 : code;
        const uint16_t upper = (level ? level + base : 0) << 4 | (kSigned ? code << 8 & 0x8000 : 0);
        to[i] = uint32_t(upper) << 16;
    }
}

// Returns the block's base.
template <bool kSigned>
inline int16_t encode(uint8_t* __restrict codes, const int32_t* values, const uint16_t* noise, int count) {
    int16_t rounded[kBlockNumel], top = 0;  // A negative value has the sign bit too.
    for (int i = 0; i < count; ++i) {
        const int32_t level = (magnitude(values[i]) + (noise[i] << 4 | 8)) >> 20;
        rounded[i] = int16_t(kSigned ? level | (values[i] >> 16 & -0x8000) : level);
    }
    for (int i = 0; i < count; ++i) top = std::max<int16_t>(top, rounded[i] & 0x7fff);
    const int16_t base = std::max(top - (kSigned ? 127 : 255), 0);
    for (int i = 0; i < count; ++i) {
        const int16_t level = rounded[i] & 0x7fff, least = kSigned ? 0 : level != 0;
        const int16_t code = std::max<int16_t>(level - base, least);
        codes[i] = uint8_t(kSigned && code ? code | (rounded[i] >> 8 & 128) : code);
    }
    return base;
}

// `bases` are those of the tile's blocks.
inline void load_moment(Tile& to, Span from, const int16_t* bases, bool is_signed, int count) {
    if (from.dtype == Dtype::bfloat16) return widen_span(to.floats(), from.as<BFloat>(), count);
    for (int i = 0; i < count; i += kBlockNumel, ++bases) {
        const uint8_t* const codes = from.as<uint8_t>() + i;
        if (count - i < kBlockNumel) (is_signed ? decode<true> : decode<false>)(to.bits + i, codes, *bases, count - i);
        else if (is_signed) decode<true>(to.bits + i, codes, *bases, kBlockNumel);
        else decode<false>(to.bits + i, codes, *bases, kBlockNumel);
    }
}

inline void store_moment(Span to, int16_t* bases, const Tile& from, const uint16_t* noise, bool is_signed, int count) {
    if (to.dtype == Dtype::bfloat16) return to_bfloat16(to.as<uint16_t>(), from, noise, count);
    for (int i = 0; i < count; i += kBlockNumel, ++bases) {
        uint8_t* const codes = to.as<uint8_t>() + i;
        const int32_t* const values = from.bits + i;
        const uint16_t* const random = noise + i;
        if (count - i < kBlockNumel) *bases = (is_signed ? encode<true> : encode<false>)(codes, values, random, count - i);
        else if (is_signed) *bases = encode<true>(codes, values, random, kBlockNumel);
        else *bases = encode<false>(codes, values, random, kBlockNumel);
    }
}

// Masters, as weights of the type `Stored` and remainders of the type `Rest`.
template <class Stored, class Rest>
struct Masters {
    static constexpr int kLacking = std::is_same_v<Stored, BFloat> ? 16 : 13;
    static constexpr int kDropped = std::max(kLacking - 8 * int(sizeof(Rest)), 0);
    static constexpr int32_t kUnit = 1 << kDropped, kMost = (1 << (8 * sizeof(Rest) - 1)) - 1;

    // A bfloat16 is a float's upper half, so it needs no conversion, and a master fails its check only as a NaN.
    static void load(Tile& __restrict to, const Stored* __restrict weights, const Rest* __restrict rests, int count) {
        if constexpr (std::is_same_v<Stored, BFloat>) {
            for (int i = 0; i < count; ++i) {
                const uint32_t weight = uint32_t(weights[i].bits) << 16;
                const uint32_t master = weight + (uint32_t(rests[i]) << kDropped);
                to.bits[i] = is_nan(master) ? weight : master;
            }
        } else {
            widen_span(to.floats(), weights, count);
            for (int i = 0; i < count; ++i) to.bits[i] = uint32_t(to.bits[i]) + (uint32_t(rests[i]) << kDropped);
            check<Scalar<float>>(to.floats(), weights, check<Wide>(to.floats(), weights, 0, count), count);
        }
    }

    static void store(Stored* __restrict weights, Rest* __restrict rests, Tile& __restrict from, const Noise& noise,
                      int count) {
        if constexpr (std::is_same_v<Stored, BFloat>) {
            for (int i = 0; i < count; ++i) {
                const uint32_t raised = uint32_t(from.bits[i]) + (noise.high[i] & (kUnit - 1));
                const uint32_t bits = is_nan(from.bits[i]) ? 0xffff0000 : raised;
                const uint16_t low = uint16_t(bits) & -kUnit, away = (noise.low[i] & 1) * (2 * kUnit) - kUnit;
                const uint16_t moved = low + (away & -uint16_t(low == 0x8000));
                weights[i].bits = uint16_t(bits >> 16) + (moved >> 15);
                rests[i] = Rest(int16_t(moved) >> kDropped);
            }
        } else {
            store_any(weights, rests, from, noise, count);
        }
    }

  private:
    static bool is_nan(uint32_t bits) { return int32_t(bits & 0x7fffffff) > 0x7f800000; }

    static void store_any(Stored* weights, Rest* __restrict rests, Tile& __restrict from, const Noise& noise, int count) {
        for (int i = 0; i < count; ++i) {
            const uint32_t bits = (uint32_t(from.bits[i]) + (noise.high[i] & (kUnit - 1))) & -kUnit;
            const uint32_t away = (noise.low[i] & 1) * (2 * kUnit) - kUnit;
            const uint32_t moved = bits + ((bits & ((1 << kLacking) - 1)) == 1 << (kLacking - 1) ? away : 0);
            from.bits[i] = is_nan(from.bits[i]) ? from.bits[i] : int32_t(moved);
        }
        Tile wide;
        round<Scalar<float>>(weights, wide, from, round<Wide>(weights, wide, from, 0, count), count);
        for (int i = 0; i < count; ++i) {
            const int32_t gap = int32_t(uint32_t(from.bits[i]) - uint32_t(wide.bits[i])) >> kDropped;
            const int32_t least = gap > -kMost ? gap : -kMost, rest = least < kMost ? least : kMost;
            rests[i] = Rest(is_nan(from.bits[i]) ? 0 : rest);
        }
    }

    template <class L>
    static int check(float* masters, const Stored* weights, int i, int end) {
        for (; i + L::kWidth <= end; i += L::kWidth) {
            const auto master = L::load(masters + i);
            L::store(masters + i, L::if_same_bits(L::rounded(master, Stored{}), L::load(weights + i), master));
        }
        return i;
    }

    template <class L>
    static int round(Stored* weights, Tile& wide, Tile& masters, int i, int end) {
        for (; i + L::kWidth <= end; i += L::kWidth) {
            const auto master = L::load(masters.floats() + i);
            L::store(wide.floats() + i, L::rounded(master, Stored{}));
            L::store(weights + i, master);
        }
        return i;
    }
};
