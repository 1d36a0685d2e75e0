// Stores that bypass the cache, for large pieces that this core won't read again soon. An ordinary store first fetches
// the line that it is about to overwrite: from memory, or from the cache of the peer that last read it.
#pragma once

#include <algorithm>

#include "spans.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace zerorng {

constexpr int64_t kTileNumel = 16 * kBlockNumel;  // This many elements stay in the L1 cache.

// Writes one piece, in any number of parts. Other threads may look once it has been destroyed.
class Writer {
  public:
    Writer(Span piece, int64_t numel)
        : streams(kCanStream && numel * itemsize(piece.dtype) >= kLeastBytes), piece(piece) {}
    Writer(const Writer&) = delete;
    ~Writer() {
#if defined(__x86_64__)
        if (streams) _mm_sfence();
#endif
    }

    // As `Kernels::copy`, to the piece's elements from `first` on.
    void copy(int64_t first, Span from, int64_t numel) {
        if (!streams) return plain_copy(piece.from(first), from, numel);
        if (from.dtype == piece.dtype) return stream(piece.from(first).data, from.data, numel * itemsize(from.dtype));
        fill(first, numel, [&](Span to, int64_t done, int64_t count) { plain_copy(to, from.from(done), count); });
    }

    // Calls make(where to write, elements done, count) until `numel` elements from `first` on are written.
    template <class Make>
    void fill(int64_t first, int64_t numel, const Make& make) {
        if (!streams) return make(piece.from(first), 0, numel);
        alignas(kLineBytes) char tile[kTileNumel * sizeof(double)];
        for (int64_t done = 0; done < numel; done += kTileNumel) {
            const int64_t count = std::min(kTileNumel, numel - done);
            make(Span{tile, piece.dtype}, done, count);
            stream(piece.from(first + done).data, tile, count * itemsize(piece.dtype));
        }
    }

  private:
    static constexpr int64_t kLeastBytes = 1 << 16;
#if defined(__x86_64__)
    static constexpr bool kCanStream = true;
#else
    static constexpr bool kCanStream = false;
#endif

    static void stream(char* to, const char* from, int64_t bytes) {
        int64_t done = std::min<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLineBytes, bytes);
        std::memcpy(to, from, done);
#if defined(__x86_64__)
        for (; done + kLineBytes <= bytes; done += kLineBytes) {
            const __m128i* const in = reinterpret_cast<const __m128i*>(from + done);
            __m128i* const out = reinterpret_cast<__m128i*>(to + done);
            for (int i = 0; i < 4; ++i) _mm_stream_si128(out + i, _mm_loadu_si128(in + i));
        }
#endif
        std::memcpy(to + done, from + done, bytes - done);
    }

    const bool streams;
    const Span piece;
    decltype(Kernels::copy) const plain_copy = active_kernels().copy;
};

}  // namespace zerorng
