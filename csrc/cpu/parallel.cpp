#include "parallel.h"

#include <atomic>
#include <exception>
#include <vector>

#include "../common/lanes.h"

namespace lipkern::LK_ISA {

void parallel_runs(int threads, int64_t count, FunctionRef<void(int, int64_t, int64_t)> f) {
  if (threads == 1 || count <= 1) return f(0, 0, count);
  // An exception that left the parallel region, such as a failed allocation, would end the process.
  std::exception_ptr error;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int t = 0; t < threads; ++t) {
    try {
      f(t, count * t / threads, count * (t + 1) / threads);
    } catch (...) {
#pragma omp critical
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

void parallel_tasks(int threads, int64_t count, FunctionRef<void(int64_t)> f) {
  std::atomic<int64_t> next = 0;
  parallel_runs(threads, count, [&](int, int64_t, int64_t) {
    for (int64_t i; (i = next++) < count;) f(i);
  });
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
