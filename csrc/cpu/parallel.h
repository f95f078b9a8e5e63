// OpenMP's loops, in the pool that torch has already started.
//
// A loop's body is called through a pointer, so that it is compiled once and not once each for one
// thread and for several.
#pragma once

#include <cstdint>

namespace lipkern::LK_ISA {

// Refers to a callable, which must outlive it. Unlike std::function, it never allocates.
template <class Signature>
class FunctionRef;

template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class F>
  FunctionRef(const F& f)
      : object_(&f), call_([](const void* object, Arguments... arguments) -> Result {
          return (*static_cast<const F*>(object))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(object_, arguments...); }

 private:
  const void* object_;
  Result (*call_)(const void*, Arguments...);
};

// Runs f(0) ... f(count - 1), each on whichever thread is free.
void parallel_tasks(int threads, int64_t count, FunctionRef<void(int64_t task)> f);

// Gives each thread one run of [0, count), the same run each time, so its cache stays useful.
void parallel_runs(int threads, int64_t count,
                   FunctionRef<void(int thread, int64_t begin, int64_t end)> f);

// Returns the largest f(begin, end) over each thread's run of [0, count), or NaN if any is.
double find_largest(int threads, int64_t count, FunctionRef<double(int64_t begin, int64_t end)> f);

}  // namespace lipkern::LK_ISA
