// The simulated device as a Python module. It is one translation unit, because torch's headers are most of the compile.
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>

#include "kernels.h"
#include "nccl.h"

namespace py = pybind11;
using namespace py::literals;

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace sim {

static py::dict to_dict(const Tally& tally) {
    py::dict result;
    for (const auto& [key, count] : tally) result[key.c_str()] = count;
    return result;
}

static py::dict read_log() {
    Log copy = [] {
        Lock lock(state_mutex);
        return seen;
    }();
    return py::dict("races"_a = to_dict(copy.races), "host_waits"_a = to_dict(copy.host_waits),
                    "launches"_a = to_dict(copy.launches), "collectives"_a = to_dict(copy.collectives));
}

static void forget_races() {
    Lock lock(state_mutex);
    seen.races.clear();
}

static std::tuple<size_t, size_t, size_t> memory_bytes() {
    Lock lock(state_mutex);
    return {memory.live_bytes, memory.peak_bytes, memory.held_bytes()};
}

static void reset_peak() {
    Lock lock(state_mutex);
    memory.peak_bytes = memory.live_bytes;
}

}  // namespace sim

PYBIND11_MODULE(_simulated_device, module) {
    using namespace sim;
    module.def("register", [](std::string folder) {
        torch_folder = folder;
        register_runtime();
        register_kernels();
    });
    module.def("read_log", read_log);
    module.def("forget_races", forget_races);
    module.def("memory_bytes", memory_bytes);
    module.def("reset_peak", reset_peak);
    module.def("host_uses", [](uintptr_t impl, bool writes) {
        auto held = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy((c10::TensorImpl*)impl);
        PinnedAllocator::use(at::Tensor(held), writes, "the host", std::nullopt);
    });

    py::class_<Nccl, c10::intrusive_ptr<Nccl>, c10d::Backend>(module, "Nccl")
        .def(py::init([](c10d::Backend* gloo, std::chrono::milliseconds timeout) {
            return c10::make_intrusive<Nccl>(c10::intrusive_ptr<c10d::Backend>::reclaim_copy(gloo), timeout);
        }))
        .def("_set_default_timeout", &Nccl::setTimeout)
        .def_readonly("timeout", &Nccl::timeout)
        .def_property_readonly("is_aborted", [](const Nccl& self) { return self.is_aborted.load(); })
        .def_property_readonly("is_shut_down", [](const Nccl& self) { return self.is_shut_down.load(); });
}
