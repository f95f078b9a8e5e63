// Reads torch tensors through DLPack's C exchange API and checks them.
#pragma once

#include <string>
#include <vector>

#include "../common/storage.h"
#include "torch_api.h"

namespace lipkern::python {

// A tensor's name in errors, such as "the gradient of parameter 3". Formatted only on failure.
struct Name {
  const char* role;
  int64_t index = -1;
  bool is_layer = false;  // Errors then carry the index, so that Python can substitute a name.

  static Name of_layer(const char* role, int64_t index) { return {role, index, true}; }

  [[noreturn]] void throw_error(bool is_type_error, const std::string& problem) const;
};

struct Device {
  int type = kDLCPU, index = 0;

  bool is_cpu() const { return type == kDLCPU; }
  bool operator==(const Device& other) const { return type == other.type && index == other.index; }
  bool operator!=(const Device& other) const { return !(*this == other); }
  std::string format() const;
};

// Valid while the GIL is held, since the shape and strides are torch's own arrays.
class TensorView {
 public:
  TensorView(py::handle object, Name name);

  char* data;
  int64_t size = 1;
  Device device;

  int rank() const { return raw_.ndim; }
  int64_t shape(int axis) const { return raw_.shape[axis]; }
  int64_t stride(int axis) const { return raw_.strides[axis]; }

  // One of the four floating types, or a TypeError.
  Dtype dtype() const;
  bool is_contiguous() const;
  // For a convolution's weight: [out, *kernel, in] with no gaps.
  bool is_channels_last() const;
  // Contiguous in some order of its axes.
  bool is_dense() const;
  bool has_layout_of(const TensorView& other) const;

  void require_dtype(Dtype expected) const;
  void require_int64() const;
  void require_size(int64_t expected) const;
  void require_contiguous() const;
  void require_device(const Device& expected) const;
  void require_shape_of(const TensorView& other) const;
  void require_no_self_overlap() const;
  [[noreturn]] void fail(const std::string& problem) const;

  std::string format_shape() const;

 private:
  // Whether the axes, fastest last, are laid out in this order with no gaps.
  bool has_order(const int* axes) const;
  std::vector<int> sort_axes_by_stride() const;
  [[noreturn]] void fail_dtype(const std::string& expected) const;

  DLTensor raw_;
  Name name_;
};

// A float or a one-element tensor: its value if it is on the host, otherwise its address.
struct ScalarView {
  ScalarView(py::handle object, Name name, double if_none = 0);

  bool is_readable_on(const Device& kernel) const { return !scalar.on_device || device == kernel; }

  py::handle source;
  Scalar scalar;
  Device device;
};

void require_length(const char* name, size_t length, size_t expected);

void* get_current_stream(const Device& device);

}  // namespace lipkern::python
