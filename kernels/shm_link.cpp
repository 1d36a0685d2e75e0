// A link through shared memory. Linux only: ranks sleep on a futex.
//
// The memory holds a counter a rank of the chunks that it has published, then one of those that it has finished
// reading, then for each rank kInFlight slots that it alone writes, in turn. Peers read a segment where it lies.
#include "link.h"

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>

namespace zerorng {
namespace {

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// It starts as zeros. A publisher stores `value` and then reads `sleepers`; a waiter raises `sleepers` and then has the
// kernel read `value`. Both are sequentially consistent, so one always sees the other.
struct alignas(kLineBytes) Counter {
    std::atomic<uint32_t> value, sleepers;

    static bool reached(uint32_t seen, uint32_t target) { return int32_t(seen - target) >= 0; }

    void publish(uint32_t number) {
        value.store(number);
        if (sleepers.load()) syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }

    // Returns at `target`, at `until`, or (with false) on a signal.
    bool await(uint32_t target, double spin_until, double until) {
        uint32_t seen;
        for (double time; !reached(seen = value.load(std::memory_order_acquire), target) && (time = now()) < until;) {
            if (time < spin_until) {
                relax();
                continue;
            }
            const timespec nap{0, long(std::min(until - time, 0.5) * 1e9)};
            sleepers.fetch_add(1);
            const bool interrupted = syscall(SYS_futex, &value, FUTEX_WAIT, seen, &nap, nullptr, 0) && errno == EINTR;
            sleepers.fetch_sub(1);
            if (interrupted) return false;
        }
        return true;
    }
};

class ShmLink : public Link {
  public:
    ShmLink(int group_rank, int size, char* memory, int64_t slot_bytes, double spin_s)
        : Link(group_rank, size, slot_bytes),
          published(reinterpret_cast<Counter*>(memory)),
          consumed(published + size),
          slots(reinterpret_cast<char*>(consumed + size)),
          spin_s(spin_s),
          rows(size) {}

  private:
    bool start(Chunk& chunk, int threads) override {
        if (lagging(consumed, chunk.number - kInFlight)) return false;
        if (chunk.gathers) {
            chunk.update(segment_in_slot(chunk, group_rank, group_rank), threads);
        } else {
            for (int peer = 0; peer < size; ++peer) {
                if (peer != group_rank) chunk.segments[peer].pack_for_peer(segment_in_slot(chunk, peer, group_rank));
            }
        }
        published[group_rank].publish(chunk.number);
        return true;
    }

    bool finish(Chunk& chunk, int threads) override {
        if (lagging(published, chunk.number)) return false;
        for (int peer = 0; peer < size; ++peer) {
            if (!chunk.gathers) {
                rows[peer] = peer == group_rank ? chunk.own_row : segment_in_slot(chunk, group_rank, peer);
            } else if (peer != group_rank) {
                chunk.segments[peer].unpack(segment_in_slot(chunk, peer, peer));
            }
        }
        add_in_order(chunk.sums, rows, threads);
        consumed[group_rank].publish(chunk.number);
        return true;
    }

    bool wait(double until) override {
        const uint32_t target = wants_to_start() ? queued.front().number - kInFlight : flying.front().number;
        Counter* const counter = lagging(wants_to_start() ? consumed : published, target);
        return !counter || counter->await(target, now() + spin_s, until);
    }

    // Only a rank that is ahead has chunks left, so this copy comes out of time that it would spend waiting.
    void let_go() override {
        for (Chunk& chunk : flying) {
            if (chunk.gathers || chunk.own_row) continue;
            chunk.own_row = segment_in_slot(chunk, group_rank, group_rank);
            chunk.segments[group_rank].pack(chunk.own_row);
        }
    }

    Counter* lagging(Counter* counters, uint32_t target) const {
        for (Counter* counter = counters; counter < counters + size; ++counter) {
            if (!Counter::reached(counter->value.load(std::memory_order_acquire), target)) return counter;
        }
        return nullptr;
    }

    Span segment_in_slot(const Chunk& chunk, int segment, int writer) const {
        char* const slot = slots + (int64_t{writer} * kInFlight + chunk.number % kInFlight) * most_bytes;
        return Span{slot, chunk.dtype}.from(chunk.segments[segment].start);
    }

    Counter *const published, *const consumed;
    char* const slots;
    const double spin_s;
    std::vector<Span> rows;
};

}  // namespace

std::unique_ptr<Link> shm_link(int group_rank, int size, char* memory, int64_t slot_bytes, double spin_s) {
    return std::make_unique<ShmLink>(group_rank, size, memory, slot_bytes, spin_s);
}

}  // namespace zerorng
#endif
