// Every operator on the device: the CPU's kernel does the arithmetic, and the schema says what is read and written.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include "runtime.h"

namespace sim {

inline const c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU), kDeviceKeys(c10::DispatchKey::PrivateUse1);

// `value`, with each of its tensors replaced by `change(tensor)`.
inline c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value.toTensor();
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    c10::impl::GenericList changed(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
    return changed;
}

// One call of an operator: its arguments go to the CPU's kernel as views, and its results come back to the device.
class Call {
   public:
    explicit Call(const c10::OperatorHandle& op)
        : op_(op), name_(op.schema().name().substr(op.schema().name().find("::") + 2)) {
        // `index` has the tag for the sake of masks, which it has passed to `nonzero` by now.
        host_waits_ = op.hasTag(at::Tag::data_dependent_output) ||
                      (op.hasTag(at::Tag::dynamic_output_shape) && name_ != "index");
    }

    void run(torch::jit::Stack& stack) {
        const auto& arguments = op_.schema().arguments();
        auto value = stack.end() - arguments.size();
        for (const c10::Argument& argument : arguments) lower(*value++, argument);
        op_.redispatchBoxed(kCpuKeys, &stack);
        for (size_t place = 0; place < views_.size(); place++) follow_resize(uses_[place].tensor, views_[place]);
        for (value = stack.end() - op_.schema().returns().size(); value != stack.end(); ++value)
            *value = map_tensors(*value, [&](const at::Tensor& result) { return raise(result); });
        launch(seen.launches, name_, current_stream, uses_);
        if (host_waits_) host_wait(end_of(current_stream), name_);
    }

   private:
    void lower(c10::IValue& value, const c10::Argument& argument) {
        if (value.isDevice()) {
            value = c10::Device(c10::kCPU);
        } else if (argument.name() == "generator") {
            at::Generator generator = value.isNone() ? default_generator : value.toGenerator();
            TORCH_CHECK(generator.device() == kDevice, "Expected a generator on ", kDevice);
            value = generator.get<Generator>()->next();
        } else {
            bool writes = argument.alias_info() && argument.alias_info()->isWrite();
            bool is_index = value.isOptionalTensorList();
            value = map_tensors(value, [&](const at::Tensor& tensor) { return lower(tensor, writes, is_index); });
        }
    }

    at::Tensor lower(const at::Tensor& tensor, bool writes, bool is_index) {
        // CUDA copies indices that are on the host, and counts a mask's elements: both make the host wait.
        host_waits_ |= is_index && (!is_on_device(tensor) || (tensor.scalar_type() == at::kBool && name_ != "index"));
        if (!is_on_device(tensor)) {
            TORCH_CHECK(is_index || (!tensor.dim() && !writes) || name_.starts_with("_foreach"),
                        "Expected all tensors to be on the same device, but ", name_, " got ", kDevice, " and cpu");
            return tensor;
        }
        uses_.push_back({tensor, writes});
        // An empty `out` is there to be resized, which a view can't be.
        views_.push_back(tensor.numel() ? on_host(tensor) : at::empty(tensor.sizes(), tensor.scalar_type()));
        return views_.back();
    }

    static void follow_resize(const at::Tensor& tensor, const at::Tensor& view) {
        if (tensor.sizes() != view.sizes()) on_host(tensor.resize_(view.sizes())).copy_(view);
    }

    at::Tensor raise(const at::Tensor& result) {
        for (size_t place = 0; place < views_.size(); place++)
            if (views_[place].is_same(result)) return uses_[place].tensor;
        at::Tensor raised = at::empty_like(result, result.options().device(kDevice));
        on_host(raised).copy_(result);
        uses_.push_back({raised, true});
        return raised;
    }

    const c10::OperatorHandle& op_;
    std::string name_;
    bool host_waits_;
    std::vector<Use> uses_;
    std::vector<at::Tensor> views_;  // One for each argument in `uses_`, where the results come last.
};

// Whether the CPU's kernel is right for any device: it changes only metadata, or is written in other operators.
inline bool is_generic(const c10::FunctionSchema& schema) {
    const std::string& name = schema.name();
    if (name == "aten::set_" || name == "aten::resize_" || name == "aten::is_set_to" || name == "aten::native_dropout")
        return true;
    const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    return alias && !alias->isWrite();
}

inline void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    if (is_generic(op.schema()))
        op.redispatchBoxed(kCpuKeys, stack);
    else
        Call(op).run(*stack);
}

// As with CUDA, a copy to or from the host waits for the stream, unless it is non-blocking. A copy to pageable memory
// waits even then.
inline at::Tensor copy(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
    bool reads = is_on_device(source), writes = is_on_device(target);
    (writes ? on_host(target) : target).copy_(reads ? on_host(source) : source);
    if (!target.numel()) return target;
    std::string name = reads && writes ? "copy" : reads ? "copy to host" : "copy from host";
    launch(seen.launches, name, current_stream, {{source, false}, {target, true}});
    PinnedAllocator::use(reads ? target : source, reads, name, current_stream);
    bool is_queued = writes ? reads || non_blocking : non_blocking && PinnedAllocator::holds(target.storage().data());
    if (!is_queued) host_wait(end_of(current_stream), name);
    return target;
}

inline at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                        std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
    return at::detail::empty_generic(size, &allocator, kDeviceKeys, c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                                std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
    return at::detail::empty_strided_generic(size, stride, &allocator, kDeviceKeys, c10::dtype_or_default(dtype));
}

inline void record_tensor(at::Tensor& tensor, c10::Stream stream) {
    record_stream(tensor.storage().data_ptr(), stream.id());
}

inline void register_kernels() {
    auto library = [](const char* space) {
        return new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
    };
    auto boxed = [] { return torch::CppFunction::makeFromBoxedFunction<run_operator>(); };
    library("_")->fallback(boxed());
    torch::Library& aten = *library("aten");
    aten.impl("empty.memory_format", empty);
    aten.impl("empty_strided", empty_strided);
    aten.impl("_copy_from", copy);
    aten.impl("record_stream", record_tensor);
    // Left to torch, a foreach operator would be one launch for each tensor, and a convolution would be refused.
    for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
        bool is_foreach = op.name.starts_with("aten::_foreach_") && op.name != "aten::_foreach_copy_";
        if (is_foreach || op.name == "aten::convolution" || op.name == "aten::convolution_backward")
            aten.impl(c10::toString(op).c_str(), boxed());
    }
}

}  // namespace sim
