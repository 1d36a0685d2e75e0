// A c10d backend with ProcessGroupNCCL's rules for waiting. gloo moves the bytes, before the call returns.
//
// An asynchronous collective runs on the group's own stream, after the current stream's work so far, and its tensors
// are kept alive until `wait()`. That orders the current stream alone, and not the host. A collective with
// `async_op=False` runs on the current stream.
#pragma once

#include <atomic>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "memory.h"

namespace sim {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class Work final : public c10d::Work {
   public:
    Work(size_t stream, std::vector<Use> uses, std::string failure, bool blocks_host)
        : stream_(stream), end_(end_of(stream)), uses_(std::move(uses)), failure_(failure), blocks_host_(blocks_host) {}

    // NCCL's watchdog keeps the tensors of work that nobody waited for until it has finished.
    ~Work() override {
        for (const Use& use : uses_) record_stream(use.tensor.storage().data_ptr(), stream_);
    }

    bool isCompleted() override { return poll_.ask(end_, "Work.is_completed"); }

    void synchronize() override {
        stream_wait(current_stream, end_);
        uses_.clear();
    }

    bool wait(std::chrono::milliseconds timeout) override {
        synchronize();
        if (blocks_host_ || timeout != kNoTimeout) host_wait(end_, "Work.wait");
        TORCH_CHECK_WITH(DistBackendError, failure_.empty(), failure_);
        return true;
    }

   private:
    size_t stream_;
    Clock end_;
    Poll poll_;
    std::vector<Use> uses_;
    std::string failure_;
    bool blocks_host_;
};

class Nccl final : public c10d::Backend {
   public:
    std::chrono::milliseconds timeout;
    std::atomic<bool> is_aborted = false, is_shut_down = false;

    Nccl(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout)
        : Backend(gloo->getRank(), gloo->getSize()), timeout(timeout), gloo_(std::move(gloo)), stream_(new_stream()) {}

    const std::string getBackendName() const override { return "nccl"; }
    void setTimeout(std::chrono::milliseconds value) { timeout = value; }  // An override, except in torch 2.8.
    void abort() override { is_aborted = true; }
    void shutdown() override { is_shut_down = true; }
    void setSequenceNumberForGroup() override {}
    uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }

    WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
        bool is_root = options.rootRank == rank_;
        return run("broadcast", options.asyncOp, is_root ? Tensors() : tensors, is_root ? tensors : Tensors(),
                   [&](Tensors& out, Tensors& in) { return gloo_->broadcast(is_root ? in : out, options); });
    }

    WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
        return run("all_reduce", options.asyncOp, tensors, {},
                   [&](Tensors& out, Tensors&) { return gloo_->allreduce(out, options); });
    }

    WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
        return run("all_gather", options.asyncOp, outputs.at(0), inputs, [&](Tensors& out, Tensors& in) {
            std::vector<Tensors> lists{out};
            return gloo_->allgather(lists, in, options);
        });
    }

    WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
        Tensors outputs{output}, inputs{input};
        return allgather_into_tensor_coalesced(outputs, inputs, options);
    }

    WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                            const c10d::AllgatherOptions& options) override {
        return run("all_gather", options.asyncOp, outputs, inputs, [&](Tensors& out, Tensors& in) {
            return gloo_->allgather_into_tensor_coalesced(flatten(out), flatten(in), options);
        });
    }

    WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::ReduceScatterOptions& options) override {
        Tensors outputs{output}, inputs{input};
        return reduce_scatter_tensor_coalesced(outputs, inputs, options);
    }

    WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                            const c10d::ReduceScatterOptions& options) override {
        return run("reduce_scatter", options.asyncOp, outputs, inputs, [&](Tensors& out, Tensors& in) {
            return gloo_->reduce_scatter_tensor_coalesced(flatten(out), flatten(in), options);
        });
    }

    WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
        bool is_root = options.rootRank == rank_;
        Tensors parts = is_root ? inputs.at(0) : Tensors();
        return run("scatter", options.asyncOp, outputs, parts, [&](Tensors& out, Tensors& in) {
            std::vector<Tensors> lists(is_root, in);
            return gloo_->scatter(out, lists, options);
        });
    }

    WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& received,
                          std::vector<int64_t>& sent, const c10d::AllToAllOptions& options) override {
        return run("all_to_all", options.asyncOp, {output}, {input}, [&](Tensors& out, Tensors& in) {
            return gloo_->alltoall_base(out[0], in[0], received, sent, options);
        });
    }

    WorkPtr send(Tensors& tensors, int peer, int tag) override {
        return run("send", true, {}, tensors, [&](Tensors&, Tensors& in) { return gloo_->send(in, peer, tag); });
    }

    WorkPtr recv(Tensors& tensors, int peer, int tag) override {
        return run("recv", true, tensors, {}, [&](Tensors& out, Tensors&) { return gloo_->recv(out, peer, tag); });
    }

    WorkPtr barrier(const c10d::BarrierOptions& options) override {
        return run("barrier", options.asyncOp, {}, {}, [&](Tensors&, Tensors&) { return gloo_->barrier(); });
    }

   private:
    static Tensors& flatten(Tensors& tensors) {
        for (at::Tensor& tensor : tensors) tensor = tensor.view(-1);
        return tensors;
    }

    WorkPtr run(const std::string& name, bool is_async, const Tensors& outputs, const Tensors& inputs,
                const std::function<WorkPtr(Tensors&, Tensors&)>& start) {
        TORCH_CHECK_WITH(DistBackendError, !is_aborted && !is_shut_down, "NCCL communicator was aborted.");
        std::vector<Use> uses;
        auto lower = [&](const Tensors& tensors, bool writes) {
            Tensors views;
            for (const at::Tensor& tensor : tensors) {
                TORCH_CHECK_VALUE(is_on_device(tensor), "Tensors must be on ", kDevice);
                TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
                uses.push_back({tensor, writes});
                views.push_back(on_host(tensor));
            }
            return views;
        };
        Tensors out = lower(outputs, true), in = lower(inputs, false);
        size_t stream = is_async ? stream_ : current_stream;
        stream_wait(stream, end_of(current_stream));
        launch(seen.collectives, name, stream, uses);
        WorkPtr moving = start(out, in);
        std::string failure;  // NCCL learns of a lost peer only after the call has returned.
        try {
            moving->wait();
        } catch (const std::exception& error) {
            failure = error.what();
        }
        if (!is_async) uses.clear();
        return c10::make_intrusive<Work>(stream, std::move(uses), failure, name == "barrier");
    }

    c10::intrusive_ptr<c10d::Backend> gloo_;
    size_t stream_;
};

}  // namespace sim
