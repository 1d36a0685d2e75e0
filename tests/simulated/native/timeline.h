// Streams and the host as vector clocks: who is sure to come after what.
//
// Kernels really run at once, on the thread that launches them. The clocks tell the story of a device that is as slow
// as it may be: no kernel counts as finished until the host has waited for it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>

#include "log.h"

namespace sim {

// For each stream, how many of its kernels are sure to have finished.
class Clock {
   public:
    int64_t operator[](size_t stream) const { return stream < times_.size() ? times_[stream] : 0; }

    void tick(size_t stream) {
        times_.resize(std::max(times_.size(), stream + 1));
        times_[stream]++;
    }

    void join(const Clock& other) {
        times_.resize(std::max(times_.size(), other.times_.size()));
        for (size_t stream = 0; stream < times_.size(); stream++)
            times_[stream] = std::max(times_[stream], other[stream]);
    }

    bool covers(const Clock& other) const {
        for (size_t stream = 0; stream < other.times_.size(); stream++)
            if ((*this)[stream] < other[stream]) return false;
        return true;
    }

   private:
    std::vector<int64_t> times_;
};

inline std::deque<Clock>& streams = *new std::deque<Clock>(1);  // Stream 0 is the default, and is not special.
inline Clock& host = *new Clock;
inline thread_local size_t current_stream = 0;

inline size_t new_stream() {
    Lock lock(state_mutex);
    streams.emplace_back();
    return streams.size() - 1;
}

// The moment at which all that is queued on `stream` has finished.
inline Clock end_of(size_t stream) {
    Lock lock(state_mutex);
    return streams.at(stream);
}

inline Clock end_of_all() {
    Lock lock(state_mutex);
    Clock end;
    for (const Clock& stream : streams) end.join(stream);
    return end;
}

inline void stream_wait(size_t stream, const Clock& moment) {
    Lock lock(state_mutex);
    streams.at(stream).join(moment);
}

inline void host_wait(const Clock& moment, const std::string& what) {
    std::string label = with_caller(what);
    Lock lock(state_mutex);
    seen.host_waits[label]++;
    host.join(moment);
}

// Answers "has it finished?" with no, unless the host knows better. To ask many times in a row, queuing nothing in
// between, is to poll: then the device catches up, and that is one host wait.
class Poll {
   public:
    bool ask(const Clock& moment, const std::string& what) {
        Clock queued = end_of_all();
        {
            Lock lock(state_mutex);
            if (host.covers(moment)) return true;
            asks_ = queued_.covers(queued) ? asks_ + 1 : 1;
            queued_ = queued;
            if (asks_ < kAsksInAPoll) return false;
        }
        host_wait(moment, what);
        return true;
    }

   private:
    static constexpr int kAsksInAPoll = 50;
    Clock queued_;
    int asks_ = 0;
};

}  // namespace sim
