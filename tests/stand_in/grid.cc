#include "lockstep/tests/stand_in/grid.h"

#include <array>
#include <bit>
#include <memory>
#include <utility>
#include <vector>

#include "lockstep/tests/stand_in/gpu.h"

namespace lockstep::stand_in {
namespace {

constexpr int kMostThreads = 1024;
// Odd, so that the stacks' tops do not all fall into one set of the processor's cache.
constexpr std::size_t kStackWords = (1 << 14) + 42;
constexpr int kSavedRegisters = 6;

// Leaves this stack in `from`, and goes on with `to`. swapcontext would make a system call each
// time, and one sum over a block switches thousands of times.
[[gnu::naked]] void switch_stack(void** /*from*/, void* /*to*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

enum class State : std::uint8_t { kReady, kAtShuffle, kAtBarrier, kEnded };

struct Thread {
  std::unique_ptr<std::uintptr_t[]> stack;
  void* top = nullptr;
  State state = State::kEnded;
  // A lane may give its next value before another has taken its last.
  std::array<std::uint64_t, 2> given{};
  unsigned shuffles = 0;
};

struct Grid {
  std::vector<Thread> threads{kMostThreads};
  const absl::FunctionRef<void()>* kernel = nullptr;
  void* scheduler = nullptr;
  unsigned block = 0;
  unsigned thread = 0;
};
Grid grid;

void pause_at(State state) {
  Thread& thread = grid.threads[grid.thread];
  thread.state = state;
  switch_stack(&thread.top, grid.scheduler);
}

[[noreturn]] void run_kernels() {
  while (true) {
    (*grid.kernel)();
    pause_at(State::kEnded);
  }
}

void prepare(Thread& thread) {
  thread.state = State::kReady;
  thread.shuffles = 0;
  if (thread.stack) return;
  thread.stack = std::make_unique_for_overwrite<std::uintptr_t[]>(kStackWords);
  // As if run_kernels had been called, and had at once called switch_stack.
  std::uintptr_t* return_address = &thread.stack[kStackWords - 2];
  *return_address = std::bit_cast<std::uintptr_t>(&run_kernels);
  thread.top = return_address - kSavedRegisters;
}

// Returns where all of its threads have stopped: at a barrier, or at their end.
State run_warp(int warp, bool backwards) {
  const Thread& first = grid.threads[warp * kWarpThreads];
  do {
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      grid.thread = (warp * kWarpThreads) + (backwards ? kWarpThreads - 1 - lane : lane);
      switch_stack(&grid.scheduler, grid.threads[grid.thread].top);
    }
    for (int lane = 1; lane < kWarpThreads; ++lane) {
      if ((&first)[lane].state != first.state) {
        fault("only some threads of a warp reach a shuffle or a barrier");
      }
    }
  } while (first.state == State::kAtShuffle);
  return first.state;
}

void run_block(int warps, bool backwards) {
  for (int ended = 0; ended == 0;) {
    for (int i = 0; i < warps; ++i) {
      ended += run_warp(backwards ? warps - 1 - i : i, backwards) == State::kEnded ? 1 : 0;
    }
    if (ended != 0 && ended != warps) fault("only some warps of a block reach a barrier");
  }
}

}  // namespace

void run_grid(std::int64_t blocks, int threads, absl::FunctionRef<void()> kernel) {
  if (blocks < 1 || threads < 1 || threads > kMostThreads || threads % kWarpThreads != 0) {
    fault("a kernel is launched with an invalid configuration");
  }
  grid.kernel = &kernel;
  for (std::int64_t block = blocks - 1; block >= 0; --block) {
    grid.block = static_cast<unsigned>(block);
    for (int i = 0; i < threads; ++i) prepare(grid.threads[i]);
    run_block(threads / kWarpThreads, /*backwards=*/block % 2 == 1);
  }
}

Index block_index() { return {grid.block}; }
Index thread_index() { return {grid.thread}; }
void wait_for_block() { pause_at(State::kAtBarrier); }

std::uint64_t exchange_in_warp(std::uint64_t value, int source) {
  Thread& thread = grid.threads[grid.thread];
  const unsigned slot = thread.shuffles++ % 2;
  thread.given[slot] = value;
  pause_at(State::kAtShuffle);
  return grid.threads[(grid.thread / kWarpThreads * kWarpThreads) + source].given[slot];
}

}  // namespace lockstep::stand_in
