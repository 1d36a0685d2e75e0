// Compiles the loops once for each instruction set, and picks among them at run time.
#include "spans.h"

#include <algorithm>
#include <iterator>
#include <type_traits>

// GCC 12 warns about the deliberately undefined vectors in its own AVX-512 header.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include "lanes.h"
#include "runtime.h"

namespace zerorng {
namespace {

namespace scalar {
using Wide = Scalar<float>;
#include "sum_loops.h"
#include "compact_loops.h"
#include "update_loops.h"
}  // namespace scalar

#if defined(__x86_64__)
ZERORNG_TARGET_BEGIN(ZERORNG_AVX2)
namespace avx2 {
using Wide = Avx2;
#include "sum_loops.h"
#include "compact_loops.h"
#include "update_loops.h"
}  // namespace avx2
ZERORNG_TARGET_END

ZERORNG_TARGET_BEGIN(ZERORNG_AVX512)
namespace avx512 {
using Wide = Avx512;
#include "sum_loops.h"
#include "compact_loops.h"
#include "update_loops.h"
}  // namespace avx512
ZERORNG_TARGET_END

#elif defined(__aarch64__)
namespace neon {
using Wide = Neon;
#include "sum_loops.h"
#include "compact_loops.h"
#include "update_loops.h"
}  // namespace neon
#endif

}  // namespace

const Kernels& active_kernels() {
    switch (active_isa()) {
#if defined(__x86_64__)
        case Isa::avx2: return avx2::kKernels;
        case Isa::avx512: return avx512::kKernels;
#elif defined(__aarch64__)
        case Isa::neon: return neon::kKernels;
#endif
        default: return scalar::kKernels;
    }
}

}  // namespace zerorng
