// A block's threads as fibers on the calling thread: quick enough for the whole test suite.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>

#include "cuda_runtime.h"

namespace emulator {
namespace {

enum class State { diverged, at_warp_barrier, at_block_barrier, finished };

// swapcontext makes a system call, so it only starts a fiber, and _longjmp does the switching.
struct Fiber {
  jmp_buf place;
  bool started;
  State state;
  alignas(16) char stack[128 << 10];  // A kernel gets its own copy of up to 32 KB of arguments.
};

Fiber fibers[kMaxThreads];
jmp_buf scheduler;
const std::function<void()>* current_kernel;

void suspend(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.place)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    (*current_kernel)();
    suspend(State::finished);
  }
}

void resume(unsigned thread) {
  threadIdx = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[threadIdx.x];
  if (fiber.started) _longjmp(fiber.place, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack;
  context.uc_stack.ss_size = sizeof fiber.stack;
  context.uc_link = nullptr;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

// The state that threads [first, last) share, if they share one.
State common_state(unsigned first, unsigned last) {
  for (unsigned thread = first + 1; thread < last; ++thread) {
    if (fibers[thread].state != fibers[first].state) return State::diverged;
  }
  return fibers[first].state;
}

// Each warp runs as far as it can before the next one starts, so a missing
// __syncthreads gives a wrong result.
bool run_block() {
  do {
    for (unsigned first = 0; first < blockDim.x; first += kWarp) {
      const unsigned last = std::min(first + kWarp, blockDim.x);
      do {
        for (unsigned thread = first; thread < last; ++thread) resume(thread);
      } while (common_state(first, last) == State::at_warp_barrier);
    }
  } while (common_state(0, blockDim.x) == State::at_block_barrier);
  return common_state(0, blockDim.x) == State::finished;
}

}  // namespace

void sync_block() { suspend(State::at_block_barrier); }
void sync_warp() { suspend(State::at_warp_barrier); }

bool run_grid(const std::function<void()>& kernel) {
  current_kernel = &kernel;
  // A GPU promises no order of blocks, so the order changes from one launch to the next.
  for (unsigned block = 0; block < gridDim.x; ++block) {
    blockIdx = launches % 2 ? block : gridDim.x - 1 - block;
    if (run_block()) continue;
    for (Fiber& fiber : fibers) fiber.started = false;
    return false;
  }
  return true;
}

}  // namespace emulator
