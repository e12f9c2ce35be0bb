// Lets ranks learn that they differ in a value whose making is not collective, such as a sampler's
// seed. The values ride on the ballots of meetings.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "lockstep/collectives/control/ballot.h"

namespace lockstep::internal {

struct Compared {
  std::atomic<std::uint64_t> value = 0;  // 0 while this rank has none.
  std::atomic<bool> differs = false;     // At the last meeting.
};

class Comparisons {
 public:
  // Each rank's nth value of a topic is compared with the others' nth, for as long as it is kept.
  std::shared_ptr<Compared> add(std::uint64_t topic) {
    auto compared = std::make_shared<Compared>();
    kept_[{topic, counts_[topic]++}] = compared;
    return compared;
  }

  std::vector<Spread> own() {
    std::erase_if(kept_, [](const auto& each) { return each.second.expired(); });
    std::vector<Spread> spreads;
    for (const auto& [key, weak] : kept_) {
      const std::shared_ptr<Compared> compared = weak.lock();
      const std::uint64_t value = compared ? compared->value.load() : 0;
      if (value != 0) spreads.push_back({key, value, value});
    }
    return spreads;
  }

  void learn(const std::vector<Spread>& spreads) {
    for (const Spread& spread : spreads) {
      if (!kept_.contains(spread.key)) continue;
      if (const auto compared = kept_[spread.key].lock()) {
        compared->differs = spread.least != spread.most;
      }
    }
  }

 private:
  std::map<std::uint64_t, std::uint64_t> counts_;
  std::map<Spread::Key, std::weak_ptr<Compared>> kept_;
};

}  // namespace lockstep::internal
