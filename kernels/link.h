// A link carries chunks between CPU ranks, and runs the kernels on them, with no Python between two chunks.
// zerorng/_ops/links.py says what callers may rely on.
#pragma once

#include <chrono>
#include <deque>
#include <memory>

#include "work.h"

namespace zerorng {

constexpr int kInFlight = 4;  // IN_FLIGHT in zerorng/_ops/links.py.

inline double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The connection to the peer `group_rank` is of no more use.
struct Broken {
    int group_rank;
    std::string reason;
};

// One piece of a segment, in the tensor that it comes from or goes to. A gradient that this rank lacks is absent.
struct Part {
    Span tensor;
    int64_t offset, numel;
};

// The part of a chunk that one rank owns.
struct Segment {
    std::vector<Part> parts;
    int64_t start = 0, width = 0;  // `start` is the sum of the widths before it.

    void pack_for_peer(Span to) const {
        for (const Part& part : parts) Writer(to.from(part.offset), part.numel).copy(0, part.tensor, part.numel);
    }

    void pack(Span to) const {
        const auto copy = active_kernels().copy;
        for (const Part& part : parts) copy(to.from(part.offset), part.tensor, part.numel);
    }

    void unpack(Span from) const {
        for (const Part& part : parts) Writer(part.tensor, part.numel).copy(0, from.from(part.offset), part.numel);
    }
};

// A chunk of gradients has `sums` for this rank's segment. A chunk of parameters `gathers`, and has `changes` for it.
struct Chunk {
    struct Changed {
        Change change;
        Part part;
    };

    bool gathers;
    Dtype dtype;
    std::vector<Segment> segments;
    Work<Sum> sums;
    Work<Changed> changes;
    uint32_t number = 0;  // Counts a link's chunks from 1, and wraps around.
    Span own_row;         // A copy of this rank's segment of gradients, once their tensors are gone.

    int64_t bytes() const { return (segments.back().start + segments.back().width) * itemsize(dtype); }

    // Updates this rank's segment. If `to` is given, each tile is copied there while it is in the L1 cache.
    void update(Span to, int threads) const {
        changes.run(threads, [&](const Changed& job, int64_t from, int64_t numel, RowSum&) {
            if (!to) return job.change.apply(from, numel);
            Writer writer(to.from(job.part.offset + from), numel);
            for (int64_t done = 0; done < numel; done += kTileNumel) {
                const int64_t count = std::min(kTileNumel, numel - done);
                job.change.apply(from + done, count);
                writer.copy(done, job.part.tensor.from(from + done), count);
            }
        });
    }
};

class Link {
  public:
    Link(int group_rank, int size, int64_t most_bytes) : group_rank(group_rank), size(size), most_bytes(most_bytes) {}
    virtual ~Link() = default;

    void add(Chunk chunk) {
        chunk.number = ++count;
        queued.push_back(std::move(chunk));
    }

    // Starts all chunks, and with `drain` finishes them. Returns how many starts and finishes are left at `until`.
    virtual int64_t advance(bool drain, int threads, double until) {
        const auto left = [&] { return int64_t(drain ? 2 * queued.size() + flying.size() : queued.size()); };
        while (true) {
            const bool starts = wants_to_start() && start(queued.front(), threads);
            if (starts) {
                flying.push_back(std::move(queued.front()));
                queued.pop_front();
            }
            const bool finishes = !flying.empty() && finish(flying.front(), threads);
            if (finishes) flying.pop_front();
            if (!left() && !finishes) break;
            if (left() && now() >= until) return left();
            if (!starts && !finishes && !wait(until)) return left();
        }
        let_go();
        return 0;
    }

    // Forgets all chunks, and with them every address that the link was given.
    virtual void close() {
        is_closed = true;
        queued.clear();
        flying.clear();
    }

    // Keeps chunks moving while no call of `advance` does, until the link is closed.
    virtual void serve() {}

    const int group_rank, size;
    const int64_t most_bytes;  // of a chunk's segments together
    bool is_closed = false;

  protected:
    bool wants_to_start() const { return !queued.empty() && flying.size() < kInFlight; }

    // These two do nothing, and return false, if they would have to wait.
    virtual bool start(Chunk& chunk, int threads) = 0;
    virtual bool finish(Chunk& chunk, int threads) = 0;
    // Sleeps until one of them may succeed, or until `until`. False if a signal came.
    virtual bool wait(double until) = 0;
    // Copies what the chunks in flight still need of the gradients.
    virtual void let_go() = 0;

    std::deque<Chunk> queued, flying;

  private:
    uint32_t count = 0;
};

#if defined(__linux__)
std::unique_ptr<Link> shm_link(int group_rank, int size, char* memory, int64_t slot_bytes, double spin_s);
std::unique_ptr<Link> socket_link(int group_rank, std::vector<int> descriptors);
#endif

}  // namespace zerorng
