// Dropout on Philox4x32-10, for each instruction set. zerorng/_ops/dropout.py defines the mask.
// Nothing here needs Python.
#pragma once

#include "lanes.h"

namespace zerorng::philox {

constexpr int kRounds = 10;
constexpr uint32_t kMultipliers[] = {0xD2511F53, 0xCD9E8D57}, kKeySteps[] = {0x9E3779B9, 0xBB67AE85};

struct Mask {
    uint32_t key[2], counter_high[2];
    uint32_t threshold;  // An element is kept if its word is at least this.
    float scale;
};

// Two contiguous matrices, whose element (row, column) is at position first + row * row_stride + column.
struct Job {
    Span out, in;
    int64_t run, first, row_stride;
    Mask mask;
};

// Each namespace has a `fill`, which writes the factors (the scale, or 0) of the kBatch positions from 4 * block on.

namespace scalar {
using Wide = Scalar<float>;
constexpr int kBatch = 4;

inline void fill(float* factors, uint64_t block, const Mask& mask) {
    uint32_t x[] = {uint32_t(block), uint32_t(block >> 32), mask.counter_high[0], mask.counter_high[1]};
    for (uint32_t round = 0; round < kRounds; ++round) {
        const uint64_t left = uint64_t(x[0]) * kMultipliers[0], right = uint64_t(x[2]) * kMultipliers[1];
        x[0] = uint32_t(right >> 32) ^ x[1] ^ (mask.key[0] + round * kKeySteps[0]);
        x[2] = uint32_t(left >> 32) ^ x[3] ^ (mask.key[1] + round * kKeySteps[1]);
        x[1] = uint32_t(right);
        x[3] = uint32_t(left);
    }
    for (int i = 0; i < 4; ++i) factors[i] = mask.scale * float(x[i] >= mask.threshold);
}

#include "philox_loops.h"
}  // namespace scalar

// With AVX2 a block stays whole in 128 bits, so the words come out in order with no transposition. One multiplication
// gives both products, as (low 0, high 0, low 1, high 1); reversed, they lie where the next round wants them.
// Several vectors go through the rounds together, to hide the latency of that chain.
#if defined(__x86_64__)
ZERORNG_TARGET_BEGIN(ZERORNG_AVX2)
namespace avx2 {
using Wide = Avx2;
constexpr int kVectors = 8, kBatch = 8 * kVectors;

inline __m256i pairs(uint64_t low, uint64_t high) { return _mm256_set_epi64x(high, low, high, low); }

inline void fill(float* factors, uint64_t block, const Mask& mask) {
    const __m256i counter = pairs(block, uint64_t(mask.counter_high[1]) << 32 | mask.counter_high[0]);
    __m256i x[kVectors], key = pairs(mask.key[0], mask.key[1]);
    for (int v = 0; v < kVectors; ++v) x[v] = _mm256_add_epi64(counter, _mm256_set_epi64x(0, 2 * v + 1, 0, 2 * v));
    for (int round = 0; round < kRounds; ++round) {
        for (int v = 0; v < kVectors; ++v) {
            const __m256i products = _mm256_mul_epu32(x[v], pairs(kMultipliers[0], kMultipliers[1]));
            x[v] = _mm256_shuffle_epi32(products, _MM_SHUFFLE(0, 1, 2, 3)) ^ (_mm256_srli_epi64(x[v], 32) ^ key);
        }
        key = _mm256_add_epi32(key, pairs(kKeySteps[0], kKeySteps[1]));
    }
    const __m256i threshold = _mm256_set1_epi32(mask.threshold);
    const __m256 scale = _mm256_set1_ps(mask.scale);
    for (int v = 0; v < kVectors; ++v) {
        const __m256i kept = _mm256_cmpeq_epi32(_mm256_max_epu32(x[v], threshold), x[v]);
        _mm256_storeu_ps(factors + 8 * v, _mm256_and_ps(_mm256_castsi256_ps(kept), scale));
    }
}

#include "philox_loops.h"
}  // namespace avx2
ZERORNG_TARGET_END

// With 32 registers there is room for one vector a word, which takes fewer instructions a round. A word is the low
// half of a 64-bit lane, whose high half is ignored. Blocks go into the lanes in the order that unpacking undoes.
ZERORNG_TARGET_BEGIN(ZERORNG_AVX512)
namespace avx512 {
using Wide = Avx512;
constexpr int kGroups = 4, kBatch = 32 * kGroups;

inline __m512i all(uint32_t word) { return _mm512_set1_epi32(word); }

inline __m512i mix(__m512i product, __m512i word, uint32_t key) {
    constexpr int kXorOfThree = 0x96;
    return _mm512_ternarylogic_epi32(_mm512_srli_epi64(product, 32), word, all(key), kXorOfThree);
}

inline __m512i join(__m512i low, __m512i high) { return _mm512_mask_shuffle_epi32(low, 0xAAAA, high, _MM_PERM_CCAA); }

inline void fill(float* factors, uint64_t block, const Mask& mask) {
    __m512i x[kGroups][4];
    for (int g = 0; g < kGroups; ++g) {
        x[g][0] = _mm512_add_epi64(_mm512_set1_epi64(block + 8 * g), _mm512_set_epi64(7, 3, 6, 2, 5, 1, 4, 0));
        x[g][1] = _mm512_srli_epi64(x[g][0], 32);
        for (int i = 0; i < 2; ++i) x[g][2 + i] = all(mask.counter_high[i]);
    }
#pragma GCC unroll 10
    for (uint32_t round = 0; round < kRounds; ++round) {
        for (int g = 0; g < kGroups; ++g) {
            const __m512i left = _mm512_mul_epu32(x[g][0], all(kMultipliers[0]));
            const __m512i right = _mm512_mul_epu32(x[g][2], all(kMultipliers[1]));
            x[g][0] = mix(right, x[g][1], mask.key[0] + round * kKeySteps[0]);
            x[g][2] = mix(left, x[g][3], mask.key[1] + round * kKeySteps[1]);
            x[g][1] = right;
            x[g][3] = left;
        }
    }
    const __m512 scale = _mm512_set1_ps(mask.scale);
    for (int g = 0; g < kGroups; ++g) {
        const __m512i front = join(x[g][0], x[g][1]), back = join(x[g][2], x[g][3]);
        const __m512i words[] = {_mm512_unpacklo_epi64(front, back), _mm512_unpackhi_epi64(front, back)};
        for (int i = 0; i < 2; ++i) {
            const __mmask16 kept = _mm512_cmpge_epu32_mask(words[i], all(mask.threshold));
            _mm512_storeu_ps(factors + 32 * g + 16 * i, _mm512_maskz_mov_ps(kept, scale));
        }
    }
}

#include "philox_loops.h"
}  // namespace avx512
ZERORNG_TARGET_END

#elif defined(__aarch64__)
// Here a vector holds one word of four blocks, and the interleaving store puts the words in order.
namespace neon {
using Wide = Neon;
constexpr int kGroups = 4, kBatch = 16 * kGroups;

// The low and the high halves of four 64-bit numbers.
inline uint32x4x2_t halves(uint64x2_t a, uint64x2_t b) {
    return vuzpq_u32(vreinterpretq_u32_u64(a), vreinterpretq_u32_u64(b));
}

inline uint32x4x2_t multiply(uint32x4_t x, uint32_t by) {
    return halves(vmull_n_u32(vget_low_u32(x), by), vmull_high_n_u32(x, by));
}

inline void fill(float* factors, uint64_t block, const Mask& mask) {
    uint32x4_t x[kGroups][4];
    for (int g = 0; g < kGroups; ++g) {
        const uint64x2_t first = vdupq_n_u64(block + 4 * g);
        const uint32x4x2_t counter = halves(first + uint64x2_t{0, 1}, first + uint64x2_t{2, 3});
        for (int i = 0; i < 2; ++i) x[g][i] = counter.val[i], x[g][2 + i] = vdupq_n_u32(mask.counter_high[i]);
    }
    for (uint32_t round = 0; round < kRounds; ++round) {
        for (int g = 0; g < kGroups; ++g) {
            const uint32x4x2_t left = multiply(x[g][0], kMultipliers[0]), right = multiply(x[g][2], kMultipliers[1]);
            x[g][0] = right.val[1] ^ x[g][1] ^ vdupq_n_u32(mask.key[0] + round * kKeySteps[0]);
            x[g][2] = left.val[1] ^ x[g][3] ^ vdupq_n_u32(mask.key[1] + round * kKeySteps[1]);
            x[g][1] = right.val[0];
            x[g][3] = left.val[0];
        }
    }
    const uint32x4_t threshold = vdupq_n_u32(mask.threshold), scale = vdupq_n_u32(bit_cast<uint32_t>(mask.scale));
    for (int g = 0; g < kGroups; ++g) {
        float32x4x4_t chosen;
        for (int i = 0; i < 4; ++i) chosen.val[i] = vreinterpretq_f32_u32(vcgeq_u32(x[g][i], threshold) & scale);
        vst4q_f32(factors + 16 * g, chosen);
    }
}

#include "philox_loops.h"
}  // namespace neon
#endif

// Drops out the job's elements [begin, end), counted row by row.
inline void drop(const Job& job, int64_t begin, int64_t end) {
    switch (active_isa()) {
#if defined(__x86_64__)
        case Isa::avx2: return avx2::drop(job, begin, end);
        case Isa::avx512: return avx512::drop(job, begin, end);
#elif defined(__aarch64__)
        case Isa::neon: return neon::drop(job, begin, end);
#endif
        default: return scalar::drop(job, begin, end);
    }
}

}  // namespace zerorng::philox
