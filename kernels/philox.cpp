// Dropout as Python calls it. zerorng/_ops/dropout.py says what it does.
#include <Python.h>

// GCC 12 warns about the deliberately undefined vectors in its own AVX-512 header.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "philox.h"

namespace zerorng {
namespace {

constexpr int64_t kNumelPerThread = 1 << 18;  // Enough work to repay starting a thread.

// The output is new, and where the allocator has just mapped it, its page faults cost more than the mask. Only whole
// huge pages that are about to be written are asked for, so no more memory is used. A refusal changes nothing.
void prefer_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uintptr_t bytes) {
#if defined(MADV_HUGEPAGE)
    constexpr uintptr_t kPageBytes = 2 << 20;
    const uintptr_t begin = (address + kPageBytes - 1) & ~(kPageBytes - 1), end = (address + bytes) & ~(kPageBytes - 1);
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

PyObject* dropout(PyObject*, PyObject* args) {
    long long out, in, code, rows, run, first, row_stride;
    philox::Mask mask;
    int threads;
    if (!PyArg_ParseTuple(args, "LLLLLLL(IIII)Ifi", &out, &in, &code, &rows, &run, &first, &row_stride, &mask.key[0],
                          &mask.key[1], &mask.counter_high[0], &mask.counter_high[1], &mask.threshold, &mask.scale,
                          &threads)) {
        return nullptr;
    }
    const Dtype dtype = Dtype(code);
    if ((dtype != Dtype::float32 && !is_16_bit(dtype)) || !out || !in || std::min({rows, run, first, row_stride}) < 0) {
        return PyErr_Format(PyExc_ValueError, "Dropout needs 16- or 32-bit floats in memory, and no negative size.");
    }
    const philox::Job job{
        {reinterpret_cast<char*>(out), dtype}, {reinterpret_cast<char*>(in), dtype}, run, first, row_stride, mask};
    Py_BEGIN_ALLOW_THREADS
    prefer_huge_pages(out, rows * run * (is_16_bit(dtype) ? 2 : 4));
    parallel_for(rows * run, kNumelPerThread, threads, [&](int64_t begin, int64_t end) { drop(job, begin, end); });
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

}  // namespace
}  // namespace zerorng

PyMethodDef philox_methods[] = {
    {"dropout", zerorng::dropout, METH_VARARGS, "Multiply a matrix by the dropout mask of its positions."},
    {nullptr, nullptr, 0, nullptr},
};
