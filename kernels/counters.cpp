// Counters in shared memory, by which the ranks of one host wait for each other. Linux only: they sleep on a futex.
#include <Python.h>

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdint>

namespace zerorng {
namespace {

// The start of a zero-filled 64-byte line. A publisher stores `value` and then reads `sleepers`; a waiter raises
// `sleepers` and then has the kernel read `value`. Both are sequentially consistent, so one always sees the other.
struct Counter {
    std::atomic<uint32_t> value;
    std::atomic<uint32_t> sleepers;
};

// A signal that another thread takes does not interrupt a futex, so a sleeper looks for one this often.
constexpr double kLongestSleepSeconds = 0.1;

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

bool reached(uint32_t value, uint32_t target) { return int32_t(value - target) >= 0; }

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// Sleeps while the counter holds `seen`. False if a signal ended the sleep.
bool sleep_on(Counter& counter, uint32_t seen, double seconds) {
    const timespec span{0, long(seconds * 1e9)};
    counter.sleepers.fetch_add(1);
    const bool interrupted = syscall(SYS_futex, &counter.value, FUTEX_WAIT, seen, &span, nullptr, 0) && errno == EINTR;
    counter.sleepers.fetch_sub(1);
    return !interrupted;
}

struct Wait {
    uintptr_t address;
    Py_ssize_t stride_bytes, count;
    uint32_t target;
    Py_ssize_t next = 0;  // All counters before this one have reached the target.
    uint32_t seen = 0;

    Counter& lagging() const { return *reinterpret_cast<Counter*>(address + next * stride_bytes); }

    bool done() {
        while (next < count && reached(seen = lagging().value.load(std::memory_order_acquire), target)) ++next;
        return next == count;
    }

    // Returns when done, at `until`, or (with false) on a signal.
    bool run(double spin_until, double until) {
        for (double time; !done() && (time = now()) < until;) {
            if (time < spin_until) {
                relax();
            } else if (!sleep_on(lagging(), seen, until - time)) {
                return false;
            }
        }
        return true;
    }
};

bool check_address(unsigned long long address, Py_ssize_t stride_bytes) {
    if (address && address % alignof(Counter) == 0 && stride_bytes % alignof(Counter) == 0) return true;
    PyErr_Format(PyExc_ValueError, "A counter's address (%llu) and stride (%zd) must be multiples of 4, and the "
                 "address not 0.", address, stride_bytes);
    return false;
}

PyObject* publish(PyObject*, PyObject* args) {
    unsigned long long address;
    unsigned int value;
    if (!PyArg_ParseTuple(args, "KI", &address, &value) || !check_address(address, 0)) return nullptr;
    Counter& counter = *reinterpret_cast<Counter*>(address);
    counter.value.store(value);
    if (counter.sleepers.load()) syscall(SYS_futex, &counter.value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    Py_RETURN_NONE;
}

PyObject* await_counters(PyObject*, PyObject* args) {
    unsigned long long address;
    Py_ssize_t stride_bytes, count;
    unsigned int target;
    double spin_s, timeout_s;
    if (!PyArg_ParseTuple(args, "KnnIdd", &address, &stride_bytes, &count, &target, &spin_s, &timeout_s) ||
        !check_address(address, stride_bytes)) {
        return nullptr;
    }
    Wait wait{uintptr_t(address), stride_bytes, std::max<Py_ssize_t>(count, 0), target};
    if (!wait.done()) {
        const double start = now(), deadline = start + timeout_s;
        bool quiet = true;
        for (double time = start; quiet && time < deadline && !wait.done(); time = now()) {
            Py_BEGIN_ALLOW_THREADS
            quiet = wait.run(start + spin_s, std::min(deadline, time + kLongestSleepSeconds));
            Py_END_ALLOW_THREADS
            if (PyErr_CheckSignals() < 0) return nullptr;
        }
    }
    return PyLong_FromSsize_t(wait.done() ? -1 : wait.next);
}

}  // namespace
}  // namespace zerorng
#endif

PyMethodDef counter_methods[] = {
#if defined(__linux__)
    {"publish", zerorng::publish, METH_VARARGS, "Set a counter, and wake those who wait for it."},
    {"await_counters", zerorng::await_counters, METH_VARARGS, "Wait until all counters have reached a target."},
#endif
    {nullptr, nullptr, 0, nullptr},
};
