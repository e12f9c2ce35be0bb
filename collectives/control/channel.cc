#include "lockstep/collectives/control/channel.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/tally.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

Tally decode_tally(std::string_view bytes) {
  WireReader reader(bytes);
  Tally tally;
  tally.read_from(reader);
  return tally;
}

}  // namespace

Channel::Channel(int rank, int size, TreeLinks links, Monitor& monitor, Timeline& timeline)
    : rank_(rank), size_(size), links_(std::move(links)), monitor_(monitor), timeline_(timeline) {}

std::string Channel::fold(std::string value, Merge merge, std::string_view purpose) {
  monitor_.check();
  ++folds_;
  const Monitor::Waiting waiting(monitor_);
  const Timeline::Scope timed(timeline_, Timeline::kWaits, purpose);
  return travel(std::move(value), merge, purpose);
}

std::string Channel::travel(std::string value, Merge merge, std::string_view purpose) {
  const Deadline deadline = Clock::now() + monitor_.timeout();
  const int cancel = monitor_.failure_fd();
  std::string theirs;
  for (const Link& child : links_.children) {
    check(child.socket.receive(theirs, deadline, cancel), child, purpose);
    value = merge(value, theirs);
  }
  if (links_.parent) {
    const Link& parent = *links_.parent;
    check(parent.socket.send(value, deadline, cancel), parent, purpose);
    check(parent.socket.receive(value, deadline, cancel), parent, purpose);
  }
  for (const Link& child : links_.children) {
    check(child.socket.send(value, deadline, cancel), child, purpose);
  }
  return value;
}

std::vector<double> Channel::sum(const std::vector<double>& values, std::string_view purpose) {
  const auto add = [](std::string_view a, std::string_view b) {
    Tally total = decode_tally(a);
    total.add(decode_tally(b));
    return total.encoded();
  };
  return decode_tally(fold(Tally(values).encoded(), add, purpose)).values(values.size());
}

std::string Channel::concatenate(std::string value, std::string_view purpose) {
  return fold(
      std::move(value), [](std::string_view a, std::string_view b) { return absl::StrCat(a, b); },
      purpose);
}

std::string Channel::any(std::string value, std::string_view purpose) {
  const auto first = [](std::string_view a, std::string_view b) {
    return std::string(a.empty() ? b : a);
  };
  return fold(std::move(value), first, purpose);
}

void Channel::check(IoStatus status, const Link& link, std::string_view purpose) {
  if (status == IoStatus::kOk) return;
  if (status == IoStatus::kTimedOut) {
    monitor_.raise_timeout(absl::StrCat("the other ranks at ", purpose));
  }
  monitor_.fail_with_symptom(absl::StrCat("the connection to rank ", link.rank, " was lost"));
  monitor_.check();
}

}  // namespace lockstep::internal
