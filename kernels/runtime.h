// What all kernels share: the choice of instruction set, and threads. Nothing here needs Python.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <pthread.h>
#include <sched.h>
#endif

// Code between ZERORNG_TARGET_BEGIN(ZERORNG_AVX2) and ZERORNG_TARGET_END may use that instruction set, while the rest
// of the library still runs on any processor. Include system headers before such a region, never inside it.
#define ZERORNG_AVX2 "avx2,f16c"
#define ZERORNG_AVX512 "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define ZERORNG_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define ZERORNG_TARGET_BEGIN(features) \
    ZERORNG_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ZERORNG_TARGET_END ZERORNG_PRAGMA(clang attribute pop)
#else
#define ZERORNG_TARGET_BEGIN(features) ZERORNG_PRAGMA(GCC push_options) ZERORNG_PRAGMA(GCC target(features))
#define ZERORNG_TARGET_END ZERORNG_PRAGMA(GCC pop_options)
#endif

namespace zerorng {

enum class Isa { scalar, avx2, avx512, neon };  // From worst to best on any one processor.
constexpr const char* kIsaNames[] = {"scalar", "avx2", "avx512", "neon"};
constexpr int kIsaCount = 4;

inline bool isa_supported(Isa isa) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    const bool avx2 = __builtin_cpu_supports("avx2");  // Every processor with AVX2 has F16C.
    if (isa == Isa::avx2) return avx2;
    if (isa == Isa::avx512) {
        return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    }
#elif defined(__aarch64__)
    if (isa == Isa::neon) return true;
#endif
    return isa == Isa::scalar;
}

inline Isa best_isa() {
    int isa = kIsaCount - 1;
    while (!isa_supported(Isa(isa))) --isa;
    return Isa(isa);
}

inline std::atomic<Isa> chosen_isa{best_isa()};

inline Isa active_isa() { return chosen_isa.load(std::memory_order_relaxed); }

// Linux may start a thread on its maker's core, and take longer to move it to an idle one than a kernel runs.
// The worker must not have ended, or glibc would restrict the caller in its place.
inline void keep_off_this_core([[maybe_unused]] std::thread& worker) {
#if defined(__linux__)
    cpu_set_t cores;
    const int own = sched_getcpu();
    if (own < 0 || sched_getaffinity(0, sizeof cores, &cores) != 0) return;
    CPU_CLR(own, &cores);
    if (CPU_COUNT(&cores)) pthread_setaffinity_np(worker.native_handle(), sizeof cores, &cores);
#endif
}

// Calls body(begin, end) on disjoint ranges that cover [0, count), on at most `threads` threads, each of which gets at
// least `grain` items. Threads live for this call only, so a fork never inherits a broken pool, and nothing competes
// with torch's OpenMP workers afterwards. `body` must not throw.
template <class Body>
void parallel_for(int64_t count, int64_t grain, int threads, const Body& body) {
    const int64_t parts = std::min<int64_t>(threads, count / std::max<int64_t>(grain, 1));
    if (parts <= 1) {
        if (count > 0) body(int64_t{0}, count);
        return;
    }
    const auto run = [&](int64_t part) { body(count * part / parts, count * (part + 1) / parts); };
    std::vector<std::thread> workers;
    workers.reserve(parts - 1);
    std::mutex placing;
    std::unique_lock until_placed(placing);
    const auto work = [&](int64_t part) {
        run(part);
        const std::lock_guard placed(placing);
    };
    for (int64_t part = 1; part < parts; ++part) {
        try {
            keep_off_this_core(workers.emplace_back(work, part));
        } catch (const std::system_error&) {  // The process may start no more threads.
            run(part);
        }
    }
    until_placed.unlock();
    run(0);
    for (std::thread& worker : workers) worker.join();
}

}  // namespace zerorng
