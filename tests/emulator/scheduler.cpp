// Runs a launch: blocks one after another, and each block's threads as fibers. Both go in a random
// order, and a thread runs on until it must wait, so a missing barrier changes the result.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

struct dim3 {
  unsigned x;
};
dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10;

enum State { READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, FINISHED };

struct Fiber {
  void* context[5];  // for __builtin_setjmp
  const void* stack;
  size_t stack_bytes;
  State state;
  unsigned long long offer;
};

Fiber fibers[MAX_THREADS], scheduler;
unsigned long long offers[MAX_THREADS];  // as they stood when each warp last met
void (*kernel)(void**);
void** arguments;
bool partial_mask;

void before_switch([[maybe_unused]] const Fiber& to) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
#endif
}

void after_switch([[maybe_unused]] bool from_scheduler) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, from_scheduler ? &scheduler.stack : nullptr,
                                  from_scheduler ? &scheduler.stack_bytes : nullptr);
#endif
}

// ASan takes libc's longjmp for the end of all frames, and spends a system call on clearing them.
[[gnu::noipa, gnu::no_sanitize_address]] void jump(Fiber& to) { __builtin_longjmp(to.context, 1); }

// Unlike swapcontext, this makes no system call.
void switch_fiber(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.context) == 0) {
    before_switch(to);
    jump(to);
  }
  after_switch(&to == &scheduler);
}

void pause(State state) {
  fibers[threadIdx.x].state = state;
  switch_fiber(fibers[threadIdx.x], scheduler);
}

void fiber_main() {
  after_switch(true);
  for (;;) {
    pause(FINISHED);
    kernel(arguments);
  }
}

// Leaves the fiber of `thread` paused just before the kernel.
void start_fiber(unsigned thread) {
  Fiber& fiber = fibers[thread];
  if (fiber.state == FINISHED) return;
  void* stack = const_cast<void*>(fiber.stack);
  if (!stack) {
    stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  fiber.stack = stack;
  fiber.stack_bytes = STACK_BYTES;
  static ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack.ss_sp = stack;
  entry.uc_stack.ss_size = STACK_BYTES;
  makecontext(&entry, fiber_main, 0);
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler.context) == 0) {
    before_switch(fiber);
    setcontext(&entry);
  }
  after_switch(false);
}

// Wakes the threads from `first` to `first + count - 1` if all of them wait in `state`.
bool release(unsigned first, unsigned count, State state) {
  Fiber *begin = fibers + first, *end = begin + count;
  if (!std::all_of(begin, end, [&](Fiber& fiber) { return fiber.state == state; })) return false;
  for (unsigned thread = first; thread < first + count; ++thread) {
    fibers[thread].state = READY;
    offers[thread] = fibers[thread].offer;
  }
  return true;
}

// Returns false if some threads wait for others that will never come.
bool run_block(const std::vector<unsigned>& threads) {
  for (unsigned thread : threads) start_fiber(thread);
  release(0, blockDim.x, FINISHED);
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned thread : threads) {
      if (fibers[thread].state != READY) continue;
      threadIdx.x = thread;
      switch_fiber(scheduler, fibers[thread]);
      moved = true;
    }
    for (unsigned first = 0; first < blockDim.x; first += WARP) {
      moved |= release(first, WARP, AT_WARP_BARRIER);
    }
    moved |= release(0, blockDim.x, AT_BLOCK_BARRIER);
  }
  return std::all_of(fibers, fibers + blockDim.x, [](Fiber& f) { return f.state == FINISHED; });
}

std::vector<unsigned> shuffled(unsigned count, std::mt19937& random) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  return order;
}

}  // namespace

void yield() { pause(READY); }

void sync_block() { pause(AT_BLOCK_BARRIER); }

const unsigned long long* exchange(unsigned mask, unsigned long long offer) {
  partial_mask |= mask != 0xffffffffu;
  fibers[threadIdx.x].offer = offer;
  pause(AT_WARP_BARRIER);
  return offers + threadIdx.x / WARP * WARP;
}

// Returns an error message, or null.
extern "C" const char* launch(void (*entry)(void**), unsigned n_blocks, unsigned n_threads,
                              void** values, unsigned seed) {
  if (!n_blocks || !n_threads || n_threads > MAX_THREADS || n_threads % WARP) {
    return "a launch needs blocks of 1 to 32 whole warps";
  }
  kernel = entry, arguments = values, partial_mask = false;
  gridDim.x = n_blocks, blockDim.x = n_threads;
  std::mt19937 random(seed);
  const std::vector<unsigned> threads = shuffled(n_threads, random);
  for (unsigned block : shuffled(n_blocks, random)) {
    blockIdx.x = block;
    if (!run_block(threads)) return "some threads miss a barrier or a shuffle";
  }
  return partial_mask ? "only whole warps can shuffle here" : nullptr;
}

}  // namespace emulator
