// Counts the bytes that the kernels read and write in chosen arrays. ThreadSanitizer's
// instrumentation reports each access, and these functions take the place of its runtime.
#include <cstddef>
#include <cstdint>

#define LK_UNTRACED __attribute__((no_sanitize("thread")))

namespace {

struct Array {
  uintptr_t begin, end;
  int64_t bytes[2];  // Read, and written.
};

Array* arrays = nullptr;
int array_count = 0;

LK_UNTRACED void count_access(const void* address, size_t size, bool is_write) {
  for (Array* array = arrays; array < arrays + array_count; ++array) {
    const auto at = reinterpret_cast<uintptr_t>(address);
    if (at >= array->begin && at < array->end) array->bytes[is_write] += size;
  }
}

}  // namespace

#define LK_HOOK(name, size, is_write)                                                      \
  LK_UNTRACED void __tsan_##name(void* address) { count_access(address, size, is_write); } \
  LK_UNTRACED void __tsan_unaligned_##name(void* address) { count_access(address, size, is_write); }
#define LK_SIZE(size) \
  LK_HOOK(read##size, size, false) LK_HOOK(write##size, size, true) static_assert(true)
#define LK_ATOMIC(bits)                                                                          \
  LK_UNTRACED uint##bits##_t __tsan_atomic##bits##_load(uint##bits##_t* at, int) { return *at; } \
  LK_UNTRACED void __tsan_atomic##bits##_store(uint##bits##_t* at, uint##bits##_t value, int) {  \
    *at = value;                                                                                 \
  }                                                                                              \
  static_assert(true)

extern "C" {

LK_UNTRACED __attribute__((visibility("default"))) void watch_arrays(Array* first, int count) {
  arrays = first;
  array_count = count;
}

LK_SIZE(1);
LK_SIZE(2);
LK_SIZE(4);
LK_SIZE(8);
LK_SIZE(16);
LK_UNTRACED void __tsan_read_range(void* address, size_t size) {
  count_access(address, size, false);
}
LK_UNTRACED void __tsan_write_range(void* address, size_t size) {
  count_access(address, size, true);
}
LK_UNTRACED void __tsan_init() {}
LK_UNTRACED void __tsan_func_entry(void*) {}
LK_UNTRACED void __tsan_func_exit() {}
LK_UNTRACED void __tsan_vptr_update(void**, void*) {}

// The fibers share one thread, so these need not be atomic.
LK_ATOMIC(8);
LK_ATOMIC(32);
LK_ATOMIC(64);
LK_UNTRACED uint32_t __tsan_atomic32_fetch_add(uint32_t* at, uint32_t value, int) {
  return (*at += value) - value;
}
LK_UNTRACED bool __tsan_atomic64_compare_exchange_weak(uint64_t* at, uint64_t*, uint64_t value, int,
                                                       int) {
  return *at = value, true;
}
}
