// The stream-order checker, for what the stand-in GPU does not reach: the CPU's worker threads,
// gradients lent to shared memory, and slabs in files. It keeps a vector clock per stream, logs
// which stream declares that it reads, writes and frees each buffer, and reports two conflicting
// uses that no chain of events orders.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "lockstep/collectives/streams/streams.h"

namespace lockstep::testing {

struct CheckerOptions {
  std::function<void(const std::string& violation)> report;
  // Tasks are delayed at random.
  std::uint64_t delay_seed;
};

// Checks all that is given to `inner`, and fills released buffers with NaN.
std::unique_ptr<internal::Streams> make_checked_streams(std::unique_ptr<internal::Streams> inner,
                                                        CheckerOptions options);

// Leaves out the waits of one kind, to show that the checker or the stand-in GPU notices.
std::unique_ptr<internal::Streams> make_forgetful_streams(std::unique_ptr<internal::Streams> inner,
                                                          internal::Edge dropped);

}  // namespace lockstep::testing
