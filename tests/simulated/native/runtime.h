// What torch asks of an accelerator's runtime: one device, streams, events, generators and pinned memory.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generator.h"

namespace sim {

struct Event {
    Clock moment;
    Poll poll;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
    using Device = c10::Device;
    using Stream = c10::Stream;

   public:
    c10::DeviceType type() const override { return kDeviceType; }
    c10::DeviceIndex deviceCount() const noexcept override { return 1; }
    Device getDevice() const override { return kDevice; }
    void setDevice(Device device) const override { TORCH_CHECK(device.index() <= 0, "There is no device ", device); }
    void uncheckedSetDevice(Device) const noexcept override {}
    Device exchangeDevice(Device device) const override { return setDevice(device), kDevice; }
    void synchronizeDevice(c10::DeviceIndex) const override { host_wait(end_of_all(), "synchronize"); }

    Stream getStream(Device) const override { return stream(current_stream); }
    Stream getDefaultStream(Device) const override { return stream(0); }
    Stream getNewStream(Device, int) const override { return stream(new_stream()); }
    Stream getStreamFromGlobalPool(Device, bool) const override { return stream(new_stream()); }
    Stream exchangeStream(Stream next) const override { return stream(std::exchange(current_stream, next.id())); }
    void synchronizeStream(const Stream& s) const override { host_wait(end_of(s.id()), "Stream.synchronize"); }
    bool queryStream(const Stream& s) const override {
        static thread_local std::map<size_t, Poll> polls;
        return polls[s.id()].ask(end_of(s.id()), "Stream.query");
    }

    void record(void** event, const Stream& s, c10::DeviceIndex, c10::EventFlag) const override {
        if (!*event) *event = new Event;
        as_event(*event).moment = end_of(s.id());
    }
    void block(void* event, const Stream& s) const override {
        if (event) stream_wait(s.id(), as_event(event).moment);
    }
    bool queryEvent(void* event) const override {
        return !event || as_event(event).poll.ask(as_event(event).moment, "Event.query");
    }
    void synchronizeEvent(void* event) const override {
        if (event) host_wait(as_event(event).moment, "Event.synchronize");
    }
    void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

    void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& s) const override {
        record_stream(pointer, s.id());
    }

   private:
    static Stream stream(size_t id) { return Stream(Stream::UNSAFE, kDevice, id); }
    static Event& as_event(void* event) { return *static_cast<Event*>(event); }
};

// Ordinary host memory that remembers that it is pinned.
struct PinnedAllocator final : c10::Allocator {
    static inline std::set<const void*>& blocks = *new std::set<const void*>;
    static inline auto& accesses = *new std::map<const void*, std::vector<Access>>;  // by block

    c10::DataPtr allocate(size_t bytes) override {
        void* data = std::aligned_alloc(kGranuleBytes, (bytes / kGranuleBytes + 1) * kGranuleBytes);
        Lock lock(state_mutex);
        blocks.insert(data);
        return {data, data, release, c10::kCPU};
    }

    static void release(void* data) {
        Lock lock(state_mutex);
        blocks.erase(data);
        accesses.erase(data);  // torch hands a pinned block out again only after its copies.
        std::free(data);
    }

    // Log what a use of a flat, pinned tensor races with: by the last kernel on `stream`, or else by the host.
    static void use(const at::Tensor& tensor, bool writes, const std::string& name, std::optional<size_t> stream) {
        if (!tensor.is_cpu() || !holds(tensor.storage().data())) return;
        auto user = std::make_shared<const std::string>(with_caller(name));
        Lock lock(state_mutex);
        const Clock& now = stream ? streams[*stream] : host;
        size_t start = tensor.storage_offset() * tensor.itemsize(), on = stream.value_or(0);
        Access access{on, now[on], start, start + tensor.nbytes(), writes, false, user};
        std::vector<Access>& earlier = accesses[tensor.storage().data()];
        std::erase_if(earlier, [&](const Access& old) { return old.is_before(host); });
        for (const Access& old : earlier)
            if (!old.is_before(now) && access.conflicts(old))
                seen.races[access.describe() + " is not ordered after " + old.describe()]++;
        if (stream) earlier.push_back(access);
    }

    static bool holds(const void* data) {
        Lock lock(state_mutex);
        return blocks.contains(data);
    }

    void copy_data(void* target, const void* source, size_t bytes) const override {
        default_copy_data(target, source, bytes);
    }
};

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator; }
    at::Generator getNewGenerator(c10::DeviceIndex) const override { return new_generator(); }
    bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }
    c10::Allocator* getPinnedMemoryAllocator() const override {
        static auto* pinned = new PinnedAllocator;
        return pinned;
    }
};

inline void register_runtime() {
    c10::SetAllocator(kDeviceType, &allocator);
    c10::impl::DeviceGuardImplRegistrar(kDeviceType, new Guard);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace sim
