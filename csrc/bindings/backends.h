// Which kernels serve a device, and how they are called.
#pragma once

#include "../common/kernels.h"
#include "tensor_view.h"

namespace lipkern::python {

// Null if the device is left to the plain PyTorch reference.
const Kernels* get_kernels(const Device& device);

// Runs `call` without the GIL, on the device's current stream.
void run_on_device(const Device& device, const std::function<void(const Context&)>& call);

void bind_backends(py::module_& module);

}  // namespace lipkern::python
