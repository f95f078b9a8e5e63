// Finds tensors that share memory, which concurrent writes would race on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace lipkern::python {

// The bytes that a kernel will write for the tensor at `index` in its list.
struct Extent {
  const char *begin, *end;
  int64_t index;

  bool operator==(const Extent&) const = default;
};

class OverlapCheck {
 public:
  // The indices of extents that overlap one that starts no later. Sorts only if the extents differ
  // from those of the last call.
  const std::vector<int64_t>& find_overlaps(std::vector<Extent> extents) {
    if (extents == extents_) return overlaps_;
    extents_ = extents;
    overlaps_.clear();
    std::sort(extents.begin(), extents.end(), [](const Extent& a, const Extent& b) {
      return a.begin != b.begin ? a.begin < b.begin : a.index < b.index;
    });
    const char* last_end = nullptr;
    for (const Extent& extent : extents) {
      if (extent.begin == extent.end) continue;
      if (extent.begin < last_end) overlaps_.push_back(extent.index);
      last_end = std::max(last_end, extent.end);
    }
    return overlaps_;
  }

 private:
  std::vector<Extent> extents_;
  std::vector<int64_t> overlaps_;
};

}  // namespace lipkern::python
