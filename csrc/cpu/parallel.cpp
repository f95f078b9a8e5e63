#include "parallel.h"

#include <exception>
#include <vector>

#include "../common/lanes.h"

namespace lipkern::LK_ISA {
namespace {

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

}  // namespace

void parallel_tasks(int threads, int64_t count, FunctionRef<void(int64_t)> f) {
  if (threads == 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) f(i);
    return;
  }
  FirstError error;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t i = 0; i < count; ++i) error.guard([&] { f(i); });
  error.rethrow();
}

void parallel_runs(int threads, int64_t count, FunctionRef<void(int, int64_t, int64_t)> f) {
  if (threads == 1 || count <= 1) return f(0, 0, count);
  FirstError error;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int t = 0; t < threads; ++t) {
    error.guard([&] { f(t, count * t / threads, count * (t + 1) / threads); });
  }
  error.rethrow();
}

double find_largest(int threads, int64_t count, FunctionRef<double(int64_t, int64_t)> f) {
  if (threads == 1) return f(0, count);
  std::vector<double> maxima(threads);
  parallel_runs(threads, count,
                [&](int thread, int64_t begin, int64_t end) { maxima[thread] = f(begin, end); });
  double largest = 0;
  for (const double value : maxima) largest = max_propagate_nan(largest, value);
  return largest;
}

}  // namespace lipkern::LK_ISA
