#include "lockstep/tests/scale/simulated_world.h"

#include <ucontext.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

namespace lockstep::testing {
namespace {

using internal::Channel;
using internal::kTreeFanOut;

constexpr std::size_t kStackBytes = 256 << 10;

// A rank's own stack, and what it has posted in the round that it waits for.
struct Fiber {
  ucontext_t context{};
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  double clock = 0;
  std::string value;
  std::optional<Channel::Merge> merge;
};

class Simulator {
 public:
  Simulator(int ranks, double hop_seconds, const std::function<void(const SimulatedRank&)>& body)
      : hop_seconds_(hop_seconds), body_(body), fibers_(ranks) {}

  void run() {
    for (Fiber& fiber : fibers_) {
      getcontext(&fiber.context);
      fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
      fiber.context.uc_link = &scheduler_;
      makecontext(&fiber.context, [] { running->run_rank(); }, 0);
    }
    running = this;
    while (true) {
      for (current_ = 0; current_ < size(); ++current_) {
        swapcontext(&scheduler_, &fibers_[current_].context);
        if (failure_) std::rethrow_exception(failure_);
      }
      const auto waiting =
          std::ranges::count_if(fibers_, [](const Fiber& one) { return one.merge.has_value(); });
      if (waiting == 0) return;
      if (waiting < size()) throw std::runtime_error("some ranks wait for others that have ended");
      hold_round();
    }
  }

 private:
  class SimulatedChannel final : public Channel {
   public:
    explicit SimulatedChannel(Simulator& simulator)
        : Channel(simulator.current_, simulator.size(), {}, simulator.monitor_,
                  simulator.timeline_),
          simulator_(simulator) {}

   private:
    std::string travel(std::string value, Merge merge, std::string_view /*purpose*/) override {
      Fiber& fiber = simulator_.fibers_[rank()];
      fiber.value = std::move(value);
      fiber.merge.emplace(merge);
      swapcontext(&fiber.context, &simulator_.scheduler_);
      fiber.merge.reset();
      return simulator_.outcome_;
    }

    Simulator& simulator_;
  };

  int size() const { return static_cast<int>(fibers_.size()); }

  void run_rank() {
    try {
      SimulatedChannel channel(*this);
      internal::Sequencer sequencer(channel, monitor_, [] {});
      body_({current_, channel, sequencer, fibers_[current_].clock});
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  void hold_round() {
    for (int rank = size() - 1; rank >= 0; --rank) {
      Fiber& parent = fibers_[rank];
      const int first = (rank * kTreeFanOut) + 1;
      for (int child = first; child < std::min(first + kTreeFanOut, size()); ++child) {
        const auto start = std::chrono::steady_clock::now();
        parent.value = parent.merge.value()(parent.value, fibers_[child].value);
        const std::chrono::duration<double> merging = std::chrono::steady_clock::now() - start;
        parent.clock =
            std::max(parent.clock, fibers_[child].clock + hop_seconds_) + merging.count();
      }
    }
    outcome_ = fibers_.front().value;
    for (int rank = 1; rank < size(); ++rank)
      fibers_[rank].clock = fibers_[(rank - 1) / kTreeFanOut].clock + hop_seconds_;
  }

  static inline Simulator* running = nullptr;  // makecontext() cannot pass a pointer.

  double hop_seconds_;
  const std::function<void(const SimulatedRank&)>& body_;
  // All ranks share these, since a monitor each would take more files than a process may open.
  internal::Monitor monitor_{0, {}, std::chrono::hours(1)};
  internal::Timeline timeline_;
  std::vector<Fiber> fibers_;
  ucontext_t scheduler_{};
  int current_ = 0;
  std::string outcome_;
  std::exception_ptr failure_;
};

}  // namespace

void simulate_world(int ranks, double hop_seconds,
                    const std::function<void(const SimulatedRank&)>& body) {
  Simulator(ranks, hop_seconds, body).run();
}

}  // namespace lockstep::testing
