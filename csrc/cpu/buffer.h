// Uninitialised scratch memory on a cache-line boundary.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <memory>

namespace lipkern::LK_ISA {

template <class S>
class Buffer {
 public:
  // Drops the contents. Never shrinks, so one buffer serves layer after layer without page faults.
  S* reserve(int64_t count) {
    if (count > capacity_) allocate(count);
    return data_;
  }
  S* reserve_zeros(int64_t count) { return std::fill_n(reserve(count), count, S{0}) - count; }
  S* data() const { return data_; }

 private:
  __attribute__((noinline)) void allocate(int64_t count) {
    // A large buffer is newly mapped, and faults on small pages take a quarter of the time.
    constexpr size_t huge_page = 1 << 21;
    const size_t bytes = count * sizeof(S), alignment = bytes < huge_page ? 64 : huge_page;
    memory_.reset(new char[bytes + alignment]);
    capacity_ = count;
    data_ =
        reinterpret_cast<S*>((uintptr_t(memory_.get()) + alignment - 1) / alignment * alignment);
#ifdef MADV_HUGEPAGE
    if (bytes >= huge_page) madvise(data_, bytes / huge_page * huge_page, MADV_HUGEPAGE);
#endif
  }

  std::unique_ptr<char[]> memory_;
  S* data_ = nullptr;
  int64_t capacity_ = -1;
};

}  // namespace lipkern::LK_ISA
