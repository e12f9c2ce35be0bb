#include "lockstep/collectives/control/agenda.h"

#include <c10/util/hash.h>
#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

// These bound the memory, for a program that seldom meets, or at ever new places.
constexpr std::size_t kLongestAgenda = 1 << 18;
constexpr std::size_t kMostKnown = 64;

constexpr int kMostRepeatsNeeded = 8;

}  // namespace

std::uint64_t Agenda::expectation(const std::optional<Request>& wanted) const {
  const auto found = known_.find(occasions_);
  if (!current_.agenda.empty() || found == known_.end()) return 0;
  const auto& [last, repeats, repeats_needed] = found->second;
  const bool starts_alike = last.path.empty() ? !wanted : wanted == last.path.front();
  if (!starts_alike || repeats < repeats_needed) return 0;
  return std::hash<std::string>()(encode(last.agenda)) | 1U;
}

void Agenda::bind() { bound_ = known_.at(occasions_).last; }

std::optional<Request> Agenda::next() const {
  if (!bound_ || current_.agenda.size() >= bound_->agenda.size()) return std::nullopt;
  return bound_->agenda[current_.agenda.size()];
}

Agenda::Role Agenda::role(const std::optional<Request>& wanted) const {
  const std::size_t made = current_.path.size();
  if (made == bound_->path.size() || wanted != bound_->path[made]) return Role::kServesTheRest;
  return bound_->turns[made] == current_.agenda.size() ? Role::kLaunches : Role::kServesOnItsWay;
}

void Agenda::note(const Request& ran, const std::optional<Request>& own) {
  if (current_.agenda.size() > kLongestAgenda) return;
  if (own) {
    current_.path.push_back(*own);
    current_.turns.push_back(current_.agenda.size());
  }
  current_.agenda.push_back(ran);
}

void Agenda::end_stretch(std::uint64_t occasion) {
  const bool was_bound = std::exchange(bound_, std::nullopt).has_value();
  Stretch ended = std::exchange(current_, {});
  if (ended.agenda.empty()) {
    occasions_ = c10::hash_combine(occasions_, occasion);
    return;
  }
  if (known_.size() > kMostKnown) forget();
  const auto [entry, is_new] = known_.try_emplace(std::exchange(occasions_, occasion));
  auto& [last, repeats, repeats_needed] = entry->second;
  const bool has_repeated =
      !is_new && ended.path == last.path && ended.agenda.size() <= kLongestAgenda;
  repeats = has_repeated ? std::min(repeats + 1, kMostRepeatsNeeded) : 0;
  if (was_bound && !has_repeated) repeats_needed = std::min(2 * repeats_needed, kMostRepeatsNeeded);
  last = std::move(ended);
}

}  // namespace lockstep::internal
