// The device's random generator. Its state is CUDA's: a seed and an offset, 16 bytes that live on the host.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include "memory.h"

namespace sim {

class Generator final : public c10::GeneratorImpl {
   public:
    Generator() : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

    // A CPU generator for one kernel's draws.
    at::Generator next() {
        std::lock_guard<std::mutex> lock(mutex_);
        uint64_t mixed = state_.seed + state_.offset * 0x9E3779B97F4A7C15;
        state_.offset += 4;
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;  // SplitMix64: the CPU's uses only the low 32 bits.
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
        return at::detail::createCPUGenerator(mixed ^ mixed >> 31);
    }

    void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
    uint64_t current_seed() const override { return state_.seed; }
    void set_offset(uint64_t offset) override { state_.offset = offset; }
    uint64_t get_offset() const override { return state_.offset; }

    uint64_t seed() override {
        set_current_seed(c10::detail::getNonDeterministicRandom());
        return state_.seed;
    }

    void set_state(const c10::TensorImpl& state) override {
        at::detail::check_rng_state(state);
        TORCH_CHECK(state.numel() == sizeof state_, "RNG state is wrong size");
        std::memcpy(&state_, state.data(), sizeof state_);
    }

    c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
        at::Tensor state = at::empty({sizeof state_}, at::kByte);
        std::memcpy(state.data_ptr(), &state_, sizeof state_);
        return state.getIntrusivePtr();
    }

   private:
    Generator* clone_impl() const override {
        auto* copy = new Generator;
        copy->state_ = state_;
        return copy;
    }

    struct {
        uint64_t seed, offset;
    } state_{c10::default_rng_seed_val, 0};
};

inline at::Generator& default_generator = *new at::Generator;

// The first one that is made becomes the default, which is how Python gets hold of it.
inline at::Generator new_generator() {
    at::Generator generator = at::make_generator<Generator>();
    if (!default_generator.defined()) default_generator = generator;
    return generator;
}

}  // namespace sim
