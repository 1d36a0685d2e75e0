// A link over one stream socket to each peer. Linux only.
//
// The calling thread sends straight from gradients and parameters, and receives straight into parameters. When it goes
// back to the backward pass, what is unsent moves to the link's own memory, and a second thread carries on. That one
// touches no other memory. Without it, a rank could wait for ever on a peer that is in a collective of the program's.
#include "link.h"

#if defined(__linux__)
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <optional>

namespace zerorng {
namespace {

// The caller is usually back sooner than the socket's buffers fill, and then the second thread need not run at all.
constexpr auto kGrace = std::chrono::milliseconds(2);
constexpr int kIdlePollMs = 20;
constexpr int kMostVectors = 256;

// Goes before every segment that is not empty, so that ranks that are out of step can't mistake one chunk for another.
struct Header {
    uint32_t number, kind;
    int64_t width;

    static Header of(const Chunk& chunk, int segment) {
        return {chunk.number, 2 * uint32_t(chunk.dtype) + chunk.gathers, chunk.segments[segment].width};
    }
    bool operator!=(const Header& other) const { return std::memcmp(this, &other, sizeof other) != 0; }
};

// The memory of one chunk in flight. Pages that nothing is copied to cost nothing.
struct Flight {
    std::vector<Header> sent, received;
    std::unique_ptr<char[]> memory;
    int64_t capacity = 0, transfers_left = 0;

    char* reserve(int64_t bytes) {
        if (!memory || bytes > capacity) {
            memory.reset(new char[bytes + kLineBytes]);
            capacity = bytes;
        }
        return memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % kLineBytes;
    }
};

// Bytes to send or receive. Those of a gradient have a `home` in their flight's memory, to move to if they must.
struct Transfer {
    char *data, *home;
    int64_t bytes;
    Flight* flight;
};

struct Peer {
    int descriptor;
    std::deque<Transfer> out, in;
};

class SocketLink : public Link {
  public:
    SocketLink(int group_rank, const std::vector<int>& descriptors)
        : Link(group_rank, int(descriptors.size()), INT64_MAX), rows(size) {
        for (const int descriptor : descriptors) peers.push_back({descriptor, {}, {}});
        for (Flight& flight : flights) flight.sent.resize(size), flight.received.resize(size);
    }

    int64_t advance(bool drain, int threads, double until) override {
        const std::lock_guard lock(mutex);
        is_parked = false;
        ++visits;
        if (failure) throw *failure;
        return Link::advance(drain, threads, until);
    }

    void close() override {
        const std::lock_guard lock(mutex);
        Link::close();
        is_parked = false;
        changed.notify_all();
    }

    void serve() override {
        std::unique_lock lock(mutex);
        while (!is_closed) {
            // Plain `wait` needs GCC 12's libstdc++ once built against it, and Anaconda's Python brings an older one.
            if (!changed.wait_for(lock, std::chrono::hours(1), [&] { return is_closed || is_parked; })) continue;
            const uint64_t visit = visits;
            const auto is_called_off = [&] { return !is_parked || visits != visit; };
            if (changed.wait_for(lock, kGrace, is_called_off)) continue;
            try {
                do {
                    for (int peer = 0; peer < size; ++peer) send(peer), receive(peer);
                    std::vector<pollfd> busy = busy_sockets();
                    if (busy.empty()) {
                        is_parked = false;
                        break;
                    }
                    lock.unlock();
                    poll(busy.data(), busy.size(), kIdlePollMs);
                    lock.lock();
                } while (!is_called_off());
            } catch (const Broken& broken) {
                failure = broken;
                is_parked = false;
            }
        }
    }

  private:
    bool start(Chunk& chunk, int threads) override {
        Flight& flight = flight_of(chunk);
        const Segment& own = chunk.segments[group_rank];
        if (chunk.gathers) {
            chunk.update({}, threads);
        } else {
            flight.reserve(chunk.bytes() + size * own.width * itemsize(chunk.dtype));
        }
        for (int turn = 1; turn < size; ++turn) {  // Each rank begins with another peer.
            const int peer = (group_rank + turn) % size;
            post_send(chunk, peer);
            post_receive(chunk, peer);
            send(peer);
        }
        return true;
    }

    bool finish(Chunk& chunk, int threads) override {
        const Flight& flight = flight_of(chunk);
        for (int peer = 0; peer < size; ++peer) {
            send(peer);
            receive(peer, &flight);
        }
        if (flight.transfers_left) return false;
        for (int peer = 0; peer < size; ++peer) {
            const Header expected = Header::of(chunk, chunk.gathers ? peer : group_rank);
            if (peer != group_rank && expected.width && flight.received[peer] != expected) {
                throw Broken{peer, "it sent another chunk than the one that was due"};
            }
            if (!chunk.gathers) rows[peer] = peer == group_rank ? chunk.own_row : inbox(chunk, peer);
        }
        add_in_order(chunk.sums, rows, threads);
        return true;
    }

    bool wait(double until) override {
        std::vector<pollfd> busy = busy_sockets(&flight_of(flying.front()));
        return poll(busy.data(), busy.size(), int(std::ceil(1000 * std::clamp(until - now(), 0.0, 1.0)))) >= 0;
    }

    void let_go() override {
        for (Chunk& chunk : flying) {
            if (chunk.gathers) return;  // These use the parameters until they are finished.
        }
        for (Chunk& chunk : flying) {
            if (chunk.own_row) continue;
            chunk.own_row = outbox(chunk, group_rank);
            chunk.segments[group_rank].pack(chunk.own_row);
        }
        for (Peer& peer : peers) {
            for (Transfer& transfer : peer.out) {
                if (transfer.data == transfer.home) continue;
                transfer.data = static_cast<char*>(std::memcpy(transfer.home, transfer.data, transfer.bytes));
            }
            is_parked |= !peer.out.empty() || !peer.in.empty();
        }
        if (is_parked) changed.notify_all();
    }

    void post_send(const Chunk& chunk, int peer) {
        Flight& flight = flight_of(chunk);
        const int segment = chunk.gathers ? group_rank : peer;
        if (!chunk.segments[segment].width) return;
        flight.sent[peer] = Header::of(chunk, segment);
        post(peers[peer].out, flight, &flight.sent[peer], sizeof(Header));
        for (const Part& part : chunk.segments[segment].parts) {
            const Span home = chunk.gathers ? part.tensor : outbox(chunk, segment).from(part.offset);
            const bool is_as_sent = part.tensor.dtype == chunk.dtype;
            if (!is_as_sent) active_kernels().copy(home, part.tensor, part.numel);
            post(peers[peer].out, flight, home.data, part.numel * itemsize(chunk.dtype));
            if (is_as_sent) peers[peer].out.back().data = part.tensor.data;
        }
    }

    void post_receive(const Chunk& chunk, int peer) {
        Flight& flight = flight_of(chunk);
        const Segment& segment = chunk.segments[chunk.gathers ? peer : group_rank];
        if (!segment.width) return;
        std::deque<Transfer>& in = peers[peer].in;
        post(in, flight, &flight.received[peer], sizeof(Header));
        if (!chunk.gathers) return post(in, flight, inbox(chunk, peer).data, segment.width * itemsize(chunk.dtype));
        for (const Part& part : segment.parts) post(in, flight, part.tensor.data, part.numel * itemsize(chunk.dtype));
    }

    static void post(std::deque<Transfer>& queue, Flight& flight, void* data, int64_t bytes) {
        queue.push_back({static_cast<char*>(data), static_cast<char*>(data), bytes, &flight});
        ++flight.transfers_left;
    }

    void send(int peer) {
        move(peer, peers[peer].out, nullptr, [](int descriptor, msghdr& message) {
            return sendmsg(descriptor, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        });
    }

    // Receiving `only` the oldest chunk leaves its rows in the cache for the sum.
    void receive(int peer, const Flight* only = nullptr) {
        move(peer, peers[peer].in, only,
             [](int descriptor, msghdr& message) { return recvmsg(descriptor, &message, MSG_DONTWAIT); });
    }

    static bool is_due(const std::deque<Transfer>& queue, size_t index, const Flight* only) {
        return index < queue.size() && (!only || queue[index].flight == only);
    }

    // Moves as many bytes as the socket takes or has without waiting.
    template <class Call>
    void move(int peer, std::deque<Transfer>& queue, const Flight* only, const Call& call) {
        for (int64_t offered = 0, moved = 0; moved == offered && is_due(queue, 0, only);) {
            iovec vectors[kMostVectors];
            msghdr message{};
            message.msg_iov = vectors;
            for (offered = 0; message.msg_iovlen < kMostVectors && is_due(queue, message.msg_iovlen, only);) {
                const Transfer& transfer = queue[message.msg_iovlen];
                vectors[message.msg_iovlen++] = {transfer.data, size_t(transfer.bytes)};
                offered += transfer.bytes;
            }
            moved = call(peers[peer].descriptor, message);
            if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return;
            if (moved < 0) throw Broken{peer, std::generic_category().message(errno)};
            if (moved == 0) throw Broken{peer, "the connection was closed"};
            for (int64_t rest = moved; rest;) {
                Transfer& transfer = queue.front();
                const int64_t bytes = std::min(rest, transfer.bytes);
                transfer.data += bytes, transfer.home += bytes, transfer.bytes -= bytes, rest -= bytes;
                if (transfer.bytes) break;
                --transfer.flight->transfers_left;
                queue.pop_front();
            }
        }
    }

    std::vector<pollfd> busy_sockets(const Flight* only = nullptr) const {
        std::vector<pollfd> busy;
        for (const Peer& peer : peers) {
            const short events = (peer.out.empty() ? 0 : POLLOUT) | (is_due(peer.in, 0, only) ? POLLIN : 0);
            if (events) busy.push_back({peer.descriptor, events, 0});
        }
        return busy;
    }

    Flight& flight_of(const Chunk& chunk) { return flights[chunk.number % kInFlight]; }

    // A flight of gradients has room for every segment, and after them for a row from every rank.
    Span outbox(const Chunk& chunk, int segment) {
        return Span{flight_of(chunk).reserve(0), chunk.dtype}.from(chunk.segments[segment].start);
    }
    Span inbox(const Chunk& chunk, int peer) {
        const Span rows_start{flight_of(chunk).reserve(0) + chunk.bytes(), chunk.dtype};
        return rows_start.from(peer * chunk.segments[group_rank].width);
    }

    std::vector<Peer> peers;
    Flight flights[kInFlight];
    std::vector<Span> rows;
    std::mutex mutex;
    std::condition_variable changed;
    bool is_parked = false;  // The caller has left bytes to move, all of them in the flights' memory.
    uint64_t visits = 0;
    std::optional<Broken> failure;
};

}  // namespace

std::unique_ptr<Link> socket_link(int group_rank, std::vector<int> descriptors) {
    return std::make_unique<SocketLink>(group_rank, descriptors);
}

}  // namespace zerorng
#endif
