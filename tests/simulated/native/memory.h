// The caching allocator, and the happens-before check of every access to its memory.
//
// As with CUDA's, a freed block can at once be handed out again on the stream that allocated it, unless `record_stream`
// named other streams: then it is held until their work so far has finished. CUDA's also splits and merges blocks, so
// any new block may lie over any freed one of its stream. The check assumes that it does, and needs no luck with sizes.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <set>

#include "timeline.h"

namespace sim {

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
inline const c10::Device kDevice(kDeviceType, 0);
constexpr size_t kGranuleBytes = 512;

// One kernel's use of a range of a block.
struct Access {
    size_t stream;
    int64_t time;
    size_t start, stop;
    bool writes;
    bool was_freed;  // It was made through a tensor that had this memory before.
    std::shared_ptr<const std::string> kernel;

    bool is_before(const Clock& moment) const { return moment[stream] >= time; }
    bool conflicts(const Access& other) const {
        return (writes || other.writes) && start < other.stop && other.start < stop;
    }
    // Whatever would race with `earlier` races with this one too.
    bool replaces(const Access& earlier) const {
        return stream == earlier.stream && start <= earlier.start && earlier.stop <= stop && writes >= earlier.writes;
    }
    std::string describe() const {
        const char* verb = was_freed ? "used it before it was freed" : writes ? "writes" : "reads";
        return *kernel + " (stream " + std::to_string(stream) + ", " + verb + ")";
    }
};

struct Block {
    void* data;
    size_t bytes, stream;
    std::set<size_t> recorded_streams;
    std::vector<Access> accesses;
};

// One stream's freed memory.
struct Pool {
    std::map<size_t, std::vector<void*>> free_by_size;
    std::map<size_t, Access> last_access_by_stream;
};

struct Memory {
    std::map<size_t, Pool> pools;
    std::vector<std::pair<std::unique_ptr<Block>, Clock>> held;  // Freed, and kept by `record_stream` until then.
    size_t live_bytes = 0, peak_bytes = 0;

    void release_held() {
        std::erase_if(held, [&](const auto& entry) {
            const auto& [block, until] = entry;
            if (!host.covers(until)) return false;
            pools[block->stream].free_by_size[block->bytes].push_back(block->data);
            return true;
        });
    }

    size_t held_bytes() {
        release_held();
        size_t total = 0;
        for (const auto& entry : held) total += entry.first->bytes;
        return total;
    }
};
inline Memory& memory = *new Memory;

inline void free_block(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    Lock lock(state_mutex);
    memory.live_bytes -= block->bytes;
    Clock until;
    for (size_t stream : block->recorded_streams) until.join(streams[stream]);
    Pool& pool = memory.pools[block->stream];
    for (const Access& access : block->accesses) {
        Access& last = pool.last_access_by_stream[access.stream];
        if (!access.is_before(until) && access.time > last.time)
            last = {access.stream, access.time, 0, SIZE_MAX, true, true, access.kernel};
    }
    if (block->recorded_streams.empty())
        pool.free_by_size[block->bytes].push_back(block->data);
    else
        memory.held.emplace_back(std::move(block), until);
}

struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        if (!bytes) return {nullptr, kDevice};
        bytes = (bytes + kGranuleBytes - 1) / kGranuleBytes * kGranuleBytes;
        Lock lock(state_mutex);
        Pool& pool = memory.pools[current_stream];
        std::vector<void*>& free = pool.free_by_size[bytes];
        if (free.empty()) memory.release_held();
        if (free.empty()) free.push_back(std::aligned_alloc(kGranuleBytes, bytes));
        auto* block = new Block{free.back(), bytes, current_stream, {}, {}};
        free.pop_back();
        std::memset(block->data, 0xFF, bytes);  // NaN in every float type, so that a read of unset memory shows.
        for (const auto& [stream, access] : pool.last_access_by_stream)
            if (!access.is_before(host)) block->accesses.push_back(access);
        memory.live_bytes += bytes;
        memory.peak_bytes = std::max(memory.peak_bytes, memory.live_bytes);
        return {block->data, block, free_block, kDevice};
    }

    void copy_data(void* target, const void* source, size_t bytes) const override {
        default_copy_data(target, source, bytes);
    }
};
inline Allocator& allocator = *new Allocator;

inline Block* block_of(const c10::DataPtr& pointer) { return pointer.cast_context<Block>(free_block); }

inline void record_stream(const c10::DataPtr& pointer, size_t stream) {
    Lock lock(state_mutex);
    if (Block* block = block_of(pointer); block && block->stream != stream) block->recorded_streams.insert(stream);
}

struct Use {
    at::Tensor tensor;
    bool writes;
};

// Queue a kernel on `stream`, count it in `tally`, and log each earlier access that it races with.
// A tensor with gaps counts as all the bytes from its first to its last.
inline void launch(Tally& tally, const std::string& name, size_t stream, const std::vector<Use>& uses) {
    auto kernel = std::make_shared<const std::string>(with_caller(name));
    Lock lock(state_mutex);
    tally[name]++;
    Clock& now = streams[stream];
    now.join(host);
    now.tick(stream);
    for (const auto& [tensor, writes] : uses) {
        Block* block = tensor.numel() ? block_of(tensor.storage().data_ptr()) : nullptr;
        if (!block) continue;
        size_t first = tensor.storage_offset(), last = first;
        for (int64_t dim = 0; dim < tensor.dim(); dim++) last += (tensor.size(dim) - 1) * tensor.stride(dim);
        size_t start = first * tensor.itemsize(), stop = (last + 1) * tensor.itemsize();
        Access access{stream, now[stream], start, stop, writes, false, kernel};
        for (const Access& earlier : block->accesses)
            if (!earlier.is_before(now) && access.conflicts(earlier))
                seen.races[access.describe() + " is not ordered after " + earlier.describe()]++;
        std::erase_if(block->accesses, [&](const Access& old) { return old.is_before(host) || access.replaces(old); });
        block->accesses.push_back(access);
    }
}

inline bool is_on_device(const at::Tensor& tensor) { return tensor.defined() && tensor.device().type() == kDeviceType; }

// A CPU tensor over the same bytes, for the CPU's kernels to work on. It does not keep them alive.
inline at::Tensor on_host(const at::Tensor& tensor) {
    c10::DataPtr bytes(tensor.storage().mutable_data(), c10::kCPU);
    c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(bytes));
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
}

}  // namespace sim
