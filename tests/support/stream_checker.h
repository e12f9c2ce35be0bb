// The stream-order checker. On a GPU a missing wait is a rare wrong result; here it is a certain
// failure. It keeps a vector clock per stream, logs which stream reads, writes and frees each
// buffer, and reports two conflicting uses that no chain of events orders.
//
// It holds the engine to CUDA's rules, even on a CPU: that the host has got past some compute does
// not order it before later work on other streams, and memory is freed in the compute stream's
// order.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/collectives/streams/streams.h"

namespace lockstep::testing {

struct CheckerOptions {
  std::function<void(const std::string& violation)> report;
  // If set, tasks are delayed at random.
  std::optional<std::uint64_t> delay_seed{};
  // Waits of this kind are left out, to show that the checker notices.
  std::optional<internal::Edge> dropped_edge{};
};

// Checks all that is given to `inner`, and fills released buffers with NaN.
std::unique_ptr<internal::Streams> make_checked_streams(std::unique_ptr<internal::Streams> inner,
                                                        CheckerOptions options);

// Runs each task at once and keeps nothing of it, as CUDA's streams do on the host. Worker threads
// hold their tasks' tensors, so only over these does the checker see every free when it happens.
// `kept` is unused but outlives the world's monitor callbacks.
std::unique_ptr<internal::Streams> make_immediate_streams(std::unique_ptr<internal::Streams> kept);

}  // namespace lockstep::testing
