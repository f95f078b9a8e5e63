// The last, partial vector of a row.
#pragma once

#include <algorithm>

#include "simd.h"

namespace lipkern::LK_ISA {

// Reads the last, partial vector of a run. Its other lanes come from beyond the run and are
// cleared; only at the very end of the array is a copy needed.
template <class T>
class Tail {
  using S = Compute<T>;
  using Bits = Like<std::conditional_t<sizeof(S) == 4, int32_t, int64_t>, Vector<S>>;

 public:
  Tail(int count, const T* end) : end_(end) { mask_ = iota<S>() < S(count); }

  LK_INLINE bool is_inside(const T* from) const {
    return __builtin_expect(end_ - from >= kLanes<S>, true);
  }
  LK_INLINE Vector<S> load_inside(const T* from) const {
    return Vector<S>(Bits(load(from)) & mask_);
  }
  LK_INLINE Vector<S> operator()(const T* from) const {
    return is_inside(from) ? load_inside(from) : Vector<S>(Bits(load_padded(from, end_)) & mask_);
  }

 private:
  __attribute__((noinline, cold)) static Vector<S> load_padded(const T* from, const T* end) {
    T copy[kLanes<S>] = {};
    std::copy(from, end, copy);
    return load(copy);
  }

  const T* end_;
  Bits mask_;
};

}  // namespace lipkern::LK_ISA
