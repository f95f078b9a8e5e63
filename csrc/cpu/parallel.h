// OpenMP's loops, in the pool that torch has already started.
#pragma once

#include <cstdint>
#include <exception>

namespace lipkern::LK_ISA {

// An exception that left a parallel region, such as a failed allocation, would end the process.
class FirstError {
 public:
  template <class F>
  void guard(F&& f) {
    try {
      f();
    } catch (...) {
#pragma omp critical
      error_ = std::current_exception();
    }
  }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

// Runs f(0) ... f(count - 1), each on whichever thread is free.
template <class F>
void parallel_tasks(int threads, int64_t count, F&& f) {
  if (threads == 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) f(i);
    return;
  }
  FirstError error;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t i = 0; i < count; ++i) error.guard([&] { f(i); });
  error.rethrow();
}

// Gives each thread one run of [0, count), the same run each time, so its cache stays useful.
template <class F>
void parallel_runs(int threads, int64_t count, F&& f) {
  if (threads == 1 || count <= 1) return f(0, 0, count);
  FirstError error;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int t = 0; t < threads; ++t) {
    error.guard([&] { f(t, count * t / threads, count * (t + 1) / threads); });
  }
  error.rethrow();
}

}  // namespace lipkern::LK_ISA
