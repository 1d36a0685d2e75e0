// Prints a digest of every kernel's results on fixed inputs, for each instruction set, with no need for Python.
// test_neon.py builds it for this machine and for aarch64, and compares the two.
#include <cinttypes>
#include <cstdio>
#include <map>
#include <random>
#include <string>

#include "spans.cpp"

using namespace zerorng;

constexpr int64_t kNumel = 4 * 1024 + 77;
constexpr Dtype kDtypes[] = {Dtype::float16, Dtype::bfloat16, Dtype::float32, Dtype::float64};

double value_at(Span span, int64_t i) {
    if (span.dtype == Dtype::float16) return widen(span.as<Half>()[i]);
    if (span.dtype == Dtype::bfloat16) return widen(span.as<BFloat>()[i]);
    return span.dtype == Dtype::float32 ? span.as<float>()[i] : span.as<double>()[i];
}

void set(Span span, int64_t i, double value) {
    if (span.dtype == Dtype::float16) span.as<Half>()[i] = narrow(float(value), Half{});
    if (span.dtype == Dtype::bfloat16) span.as<BFloat>()[i] = narrow(float(value), BFloat{});
    if (span.dtype == Dtype::float32) span.as<float>()[i] = float(value);
    if (span.dtype == Dtype::float64) span.as<double>()[i] = value;
}

struct Run {
    std::mt19937_64 random;
    std::vector<std::vector<char>> memory;
    std::vector<Span> spans;
    ExactSum squares;
    bool any_bits = false;  // Else values of ordinary size.

    Span span(Dtype dtype, bool positive = false) {
        const Span made{memory.emplace_back(kNumel * 8).data(), dtype};
        for (int64_t i = 0; i < kNumel; ++i) {
            const uint64_t bits = random();
            set(made, i, positive ? bits * 0x1p-64 : int64_t(bits) * 0x1p-62);
            if (any_bits) std::memcpy(made.from(i).data, &bits, itemsize(dtype));
        }
        return spans.emplace_back(made);
    }

    void print(const char* kernel, Dtype dtype) {
        uint64_t digest = 0;
        const auto mix = [&](uint64_t word) { digest = (digest ^ digest >> 29 ^ word) * 0x9e3779b97f4a7c15; };
        for (const Span made : spans) {
            for (int64_t i = 0; i < kNumel; ++i) {
                const double value = value_at(made, i);
                mix(value != value ? 1 : bit_cast<uint64_t>(value));
            }
        }
        for (const uint64_t word : squares.words) mix(word);
        std::printf("%s %s/%d/%d %" PRIx64 "\n", kIsaNames[int(active_isa())], kernel, int(dtype), any_bits, digest);
        spans.clear();
        squares = {};
    }

    // Three steps from blank state, whose bytes all show in the weights.
    void compact(const Rule& rule, Update update) {
        for (const Dtype stored : {Dtype::bfloat16, Dtype::uint8}) {
            const auto zeros = [&](Dtype dtype) { return Span{memory.emplace_back(kNumel * 2).data(), dtype}; };
            update.param = span(update.param.dtype);
            update.master = zeros(stored == Dtype::uint8 ? Dtype::int8 : Dtype::int16);
            for (int k = 0; k < rule.state_count; ++k) update.state[k] = zeros(stored);
            update.base_gap = (kNumel / kBlockNumel + 1) * kBlockNumel;
            for (update.first_draw = 0; update.first_draw < 3; ++update.first_draw) rule.update(update, 0, kNumel);
            print((std::string(rule.name) + (stored == Dtype::uint8 ? "-8" : "-16")).c_str(), update.param.dtype);
        }
    }

    void all(Dtype dtype) {
        const Kernels& kernels = active_kernels();
        const Dtype wide = is_16_bit(dtype) ? Dtype::float32 : dtype;
        const Span rows[] = {span(wide), span(dtype), span(dtype)};
        kernels.copy(span(wide), rows[1], kNumel);
        print("copy", dtype);
        for (const bool fresh : {false, true}) kernels.ordered_sum(span(wide), fresh, rows, 3, kNumel, &squares);
        print("ordered_sum", dtype);
        kernels.sum_squares(rows[1], kNumel, squares);
        print("sum_squares", dtype);

        const std::map<std::string, std::vector<double>> coefficients = {
            {"adam", {-1, 0.1, 0.99, 0.1, 0.999, 0.001, 3.7, 1e-8, 0.01, 5}},
            {"sgd", {1, 0.1, 0.9, 0.8, 1, 0, 0.1, 5}},
        };
        for (const Rule* rule = kernels.rules; rule < kernels.rules + kernels.rule_count; ++rule) {
            Update update{span(dtype), span(wide), span(wide), {}, coefficients.at(rule->name).data(), 3, 0.7};
            for (int k = 0; k < rule->state_count; ++k) update.state[k] = span(wide, k == rule->state_count - 1);
            for (int64_t i = 0; i < kNumel; i += 2) set(update.param, i, value_at(update.master, i));
            rule->update(update, 0, kNumel);
            print(rule->name, dtype);
            if (wide == Dtype::float32 && !any_bits) compact(*rule, update);
        }
    }
};

int main() {
    for (int isa = 0; isa < kIsaCount; ++isa) {
        if (!isa_supported(Isa(isa))) continue;
        chosen_isa = Isa(isa);
        Run run;
        for (const bool any_bits : {false, true}) {
            run.any_bits = any_bits;
            for (const Dtype dtype : kDtypes) run.all(dtype);
        }
    }
}
