// One struct an instruction set, with the few operations that differ between them. Arithmetic uses plain operators.
//
//   Vector, kWidth        what one step of a loop works on
//   load, store           convert from and to the type in memory, rounding to nearest even
//   rounded(v, T{})       v as it would read back after being stored as T
//   if_same_bits(a, b, c) c where a and b have equal bits, else b
//   Doubles, load_doubles the same register as doubles, for the norm; fold() adds its halves until one is left
#pragma once

#include <cmath>

#include "runtime.h"
#include "spans.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace zerorng {

struct Half {
    uint16_t bits;
};
struct BFloat {
    uint16_t bits;
};

inline float widen(BFloat value) { return bit_cast<float>(uint32_t(value.bits) << 16); }

inline float widen(Half value) {
    const uint32_t sign = uint32_t(value.bits & 0x8000) << 16, rest = value.bits & 0x7fff;
    if (rest < 0x400) return bit_cast<float>(sign | bit_cast<uint32_t>(float(rest) * 0x1p-24f));
    return bit_cast<float>(sign | (rest >= 0x7c00 ? rest << 13 | 0x7f800000 : (rest << 13) + (112 << 23)));
}

inline BFloat narrow(float value, BFloat) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return {uint16_t(value != value ? 0xffff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

inline Half narrow(float value, Half) {
    const uint32_t bits = bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
    if (rest > 0x7f800000) return {uint16_t(sign | 0x7e00)};
    if (rest >= 0x47800000) return {uint16_t(sign | 0x7c00)};
    // Adding 0.5 rounds to a multiple of 2**-24, the spacing of subnormal halves.
    if (rest < 0x38800000) return {uint16_t(sign | (bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5f) - 0x3f000000))};
    return {uint16_t(sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13)};
}

// One element at a time: for any processor, for the ends of spans, and for float64.
template <class T>
struct Scalar {
    using Vector = T;
    using Doubles = double;
    static constexpr int kWidth = 1, kDoubles = 1;

    static T splat(T value) { return value; }
    static T sqrt(T value) { return std::sqrt(value); }
    static T load(const T* from) { return *from; }
    static T load(const Half* from) { return widen(*from); }
    static T load(const BFloat* from) { return widen(*from); }
    static void store(T* to, T value) { *to = value; }
    static void store(Half* to, T value) { *to = narrow(value, Half{}); }
    static void store(BFloat* to, T value) { *to = narrow(value, BFloat{}); }
    template <class Narrow>
    static T rounded(T value, Narrow type) { return widen(narrow(value, type)); }
    static T if_same_bits(T a, T b, T c) { return std::memcmp(&a, &b, sizeof a) == 0 ? c : b; }
    template <class Stored>
    static double load_doubles(const Stored* from) { return *from; }
    static double fold(double value) { return value; }
};

#if defined(__x86_64__)
ZERORNG_TARGET_BEGIN(ZERORNG_AVX2)
struct Avx2 {
    using Vector = __m256;
    using Doubles = __m256d;
    static constexpr int kWidth = 8, kDoubles = 4;

    static Vector splat(float value) { return _mm256_set1_ps(value); }
    static Vector sqrt(Vector value) { return _mm256_sqrt_ps(value); }
    static Vector load(const float* from) { return _mm256_loadu_ps(from); }
    static Vector load(const Half* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }
    static Vector load(const BFloat* from) {
        return Vector(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)), 16));
    }
    static void store(float* to, Vector value) { _mm256_storeu_ps(to, value); }
    static void store(Half* to, Vector value) {
        _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
    }
    static void store(BFloat* to, Vector value) {
        const __m256i bits = _mm256_srli_epi32(__m256i(rounded(value, BFloat{})), 16);
        const __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
        _mm_storeu_si128((__m128i*)to, packed);
    }
    static Vector rounded(Vector value, Half) {
        return _mm256_cvtph_ps(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
    }
    static Vector rounded(Vector value, BFloat) {
        typedef uint32_t Bits __attribute__((vector_size(32)));
        const Bits bits = Bits(value), nan = Bits(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
        return Vector(((bits + 0x7fffu + (bits >> 16 & 1u)) | nan) & 0xffff0000u);
    }
    static Vector if_same_bits(Vector a, Vector b, Vector c) {
        return _mm256_blendv_ps(b, c, Vector(_mm256_cmpeq_epi32(__m256i(a), __m256i(b))));
    }
    static Doubles load_doubles(const float* from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }
    static Doubles load_doubles(const double* from) { return _mm256_loadu_pd(from); }
    static double fold(Doubles value) {
        const __m128d pair = _mm256_castpd256_pd128(value) + _mm256_extractf128_pd(value, 1);
        return pair[0] + pair[1];
    }
};
ZERORNG_TARGET_END

ZERORNG_TARGET_BEGIN(ZERORNG_AVX512)
struct Avx512 {
    using Vector = __m512;
    using Doubles = __m512d;
    static constexpr int kWidth = 16, kDoubles = 8;

    static Vector splat(float value) { return _mm512_set1_ps(value); }
    static Vector sqrt(Vector value) { return _mm512_sqrt_ps(value); }
    static Vector load(const float* from) { return _mm512_loadu_ps(from); }
    static Vector load(const Half* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)); }
    static Vector load(const BFloat* from) {
        return Vector(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)), 16));
    }
    static void store(float* to, Vector value) { _mm512_storeu_ps(to, value); }
    static void store(Half* to, Vector value) {
        _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
    }
    static void store(BFloat* to, Vector value) {
        const __m512i bits = _mm512_srli_epi32(__m512i(rounded(value, BFloat{})), 16);
        _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi32_epi16(bits));
    }
    static Vector rounded(Vector value, Half) {
        return _mm512_cvtph_ps(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
    }
    static Vector rounded(Vector value, BFloat) {  // The processor's own conversion would flush subnormals.
        typedef uint32_t Bits __attribute__((vector_size(64)));
        const Bits bits = Bits(value), nan = Bits(_mm512_movm_epi32(_mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q)));
        return Vector(((bits + 0x7fffu + (bits >> 16 & 1u)) | nan) & 0xffff0000u);
    }
    static Vector if_same_bits(Vector a, Vector b, Vector c) {
        return _mm512_mask_blend_ps(_mm512_cmpeq_epi32_mask(__m512i(a), __m512i(b)), b, c);
    }
    static Doubles load_doubles(const float* from) { return _mm512_cvtps_pd(_mm256_loadu_ps(from)); }
    static Doubles load_doubles(const double* from) { return _mm512_loadu_pd(from); }
    static double fold(Doubles value) {
        return Avx2::fold(_mm512_castpd512_pd256(value) + _mm512_extractf64x4_pd(value, 1));
    }
};
ZERORNG_TARGET_END

#elif defined(__aarch64__)
struct Neon {
    using Vector = float32x4_t;
    using Doubles = float64x2_t;
    static constexpr int kWidth = 4, kDoubles = 2;

    static Vector splat(float value) { return vdupq_n_f32(value); }
    static Vector sqrt(Vector value) { return vsqrtq_f32(value); }
    static Vector load(const float* from) { return vld1q_f32(from); }
    static Vector load(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))); }
    static Vector load(const BFloat* from) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16)); }
    static void store(float* to, Vector value) { vst1q_f32(to, value); }
    static void store(Half* to, Vector value) { vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(value))); }
    static void store(BFloat* to, Vector value) {
        vst1_u16(&to->bits, vshrn_n_u32(vreinterpretq_u32_f32(rounded(value, BFloat{})), 16));
    }
    static Vector rounded(Vector value, Half) { return vcvt_f32_f16(vcvt_f16_f32(value)); }
    static Vector rounded(Vector value, BFloat) {
        const uint32x4_t bits = vreinterpretq_u32_f32(value), nan = vmvnq_u32(vceqq_f32(value, value));
        return vreinterpretq_f32_u32(((bits + 0x7fffu + (bits >> 16 & 1u)) | nan) & 0xffff0000u);
    }
    static Vector if_same_bits(Vector a, Vector b, Vector c) {
        return vbslq_f32(vceqq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)), c, b);
    }
    static Doubles load_doubles(const float* from) { return vcvt_f64_f32(vld1_f32(from)); }
    static Doubles load_doubles(const double* from) { return vld1q_f64(from); }
    static double fold(Doubles value) { return vaddvq_f64(value); }
};
#endif

}  // namespace zerorng
