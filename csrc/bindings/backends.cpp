#include "backends.h"

#include <pybind11/stl.h>

#include <map>

namespace lipkern::python {
namespace {

// Everything here is guarded by the GIL.
std::vector<std::pair<std::string, const Kernels*>> cpu_backends;  // Best first.
size_t selected_index = 0;
std::map<int, std::string> cuda_errors;

void find_instruction_sets() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    cpu_backends.emplace_back("avx512", &avx512::kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    cpu_backends.emplace_back("avx2", &avx2::kernels);
  }
#endif
  cpu_backends.emplace_back("baseline", &baseline::kernels);
  cpu_backends.emplace_back("reference", nullptr);
}

// Empty if the CUDA kernels run on this device.
const std::string& get_cuda_error(int device) {
  const auto [entry, is_new] = cuda_errors.try_emplace(device);
  if (is_new) {
#ifdef LK_WITH_CUDA
    if (const char* error = cuda::get_device_error(device)) entry->second = error;
#else
    entry->second = "lipkern was built without CUDA";
#endif
  }
  return entry->second;
}

void select_cpu_backend(const std::string& name) {
  std::string names;
  for (size_t i = 0; i < cpu_backends.size(); ++i) {
    if (cpu_backends[i].first == name) {
      selected_index = i;
      return;
    }
    names += (i ? ", " : "") + cpu_backends[i].first;
  }
  throw py::value_error("the CPU back end must be one of " + names + ", got '" + name + "'");
}

}  // namespace

const Kernels* get_kernels(const Device& device) {
  if (device.is_cpu()) return cpu_backends[selected_index].second;
#ifdef LK_WITH_CUDA
  if (device.type == kDLCUDA && get_cuda_error(device.index).empty()) return &cuda::kernels;
#endif
  return nullptr;
}

void run_on_device(const Device& device, const std::function<void(const Context&)>& call) {
  // torch's allocator hands freed memory only to later work on the same stream.
  std::vector<py::object> scratch;
  const auto allocate = [&](int64_t bytes) -> void* {
    const py::gil_scoped_acquire acquire;
    const py::object tensor =
        get_torch().allocate_bytes(bytes, device.is_cpu() ? -1 : device.index);
    scratch.push_back(tensor);
    return TensorView(tensor, {"scratch"}).data;
  };
  const int threads =
      take_result(PyObject_CallNoArgs(get_torch().get_num_threads.ptr())).cast<int>();
  const Context context{device.index, get_current_stream(device), threads, allocate};
  const py::gil_scoped_release release;
  call(context);
}

void bind_backends(py::module_& module) {
  find_instruction_sets();
  module.def("list_cpu_backends", [] {
    std::vector<std::string> names;
    for (const auto& choice : cpu_backends) names.push_back(choice.first);
    return names;
  });
  module.def("get_cpu_backend", [] { return cpu_backends[selected_index].first; });
  module.def("select_cpu_backend", select_cpu_backend);
  // The tests register the CUDA kernels, compiled for the host, as a CPU back end.
  module.def("add_cpu_backend", [](const std::string& name, uintptr_t kernels) {
    cpu_backends.emplace_back(name, reinterpret_cast<const Kernels*>(kernels));
  });
  module.def("get_cuda_error", get_cuda_error);
#ifdef _OPENMP
  module.attr("has_openmp") = true;
#else
  module.attr("has_openmp") = false;
#endif
}

}  // namespace lipkern::python
