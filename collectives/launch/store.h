// c10d's store, through which ranks find each other.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>

#include "absl/functional/function_ref.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/launch/beacon.h"
#include "lockstep/collectives/launch/placement.h"

namespace lockstep::internal {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

// How long a rank that is about to fail spends on letting the others know why.
inline constexpr std::chrono::milliseconds kCourtesyTime{3000};
// Rank 0 sets it once the roll call is over.
inline constexpr char kOutcomeKey[] = "outcome";

struct OpenStore {
  StorePtr store;                    // With none of an earlier attempt's keys.
  std::unique_ptr<Beacon> beacon{};  // Keep it until all ranks have arrived.
};

// Collective. Throws if rank 0 cannot be reached by the deadline.
OpenStore open_store(const Placement& placement, Deadline deadline);

bool is_single_host(const Placement& placement);
std::string loopback_for(const std::string& master);

void set(c10d::Store& store, const std::string& key, const std::string& value);
std::string get(c10d::Store& store, const std::string& key);
bool poll_until(Deadline deadline, absl::FunctionRef<bool()> done);

// A store's client waits without limit for most answers. If the time runs out, the thread that runs
// `work` is left behind, so `work` must own all that it uses.
template <typename Work>
auto run_within(Deadline deadline, const std::string& otherwise, Work work) {
  std::packaged_task task(std::move(work));
  auto result = task.get_future();
  std::thread thread(std::move(task));
  if (result.wait_until(deadline) == std::future_status::timeout) {
    thread.detach();
    throw Error(otherwise);
  }
  thread.join();
  return result.get();
}

}  // namespace lockstep::internal
