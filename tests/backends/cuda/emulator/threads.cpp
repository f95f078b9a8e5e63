// A block's threads as real threads: slow, but the sanitizers understand them.
#include <pthread.h>

#include <algorithm>
#include <deque>
#include <thread>
#include <vector>

#include "cuda_runtime.h"

namespace emulator {
namespace {

class Barrier {
 public:
  explicit Barrier(unsigned threads) { pthread_barrier_init(&barrier_, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&barrier_); }
  Barrier(const Barrier&) = delete;
  void wait() { pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_;
};

thread_local Barrier *block_barrier, *warp_barrier;

}  // namespace

void sync_block() { block_barrier->wait(); }
void sync_warp() { warp_barrier->wait(); }

// Threads that miss a barrier hang here. It is the fibers that report them.
bool run_grid(const std::function<void()>& kernel) {
  // Blocks reuse the shared memory, so all threads leave one before any enters the next. With one
  // barrier for both ends, ThreadSanitizer would take a late waker to have seen the others' work.
  Barrier within(blockDim.x), start(blockDim.x), end(blockDim.x);
  std::deque<Barrier> warps;
  for (unsigned first = 0; first < blockDim.x; first += kWarp) {
    warps.emplace_back(std::min(kWarp, blockDim.x - first));
  }
  std::vector<std::thread> threads;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx = thread;
      block_barrier = &within;
      warp_barrier = &warps[thread / kWarp];
      for (unsigned block = 0; block < gridDim.x; ++block) {
        blockIdx = block;
        start.wait();
        kernel();
        end.wait();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return true;
}

}  // namespace emulator
