#include "lockstep/fsdp/stages/simulator.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

using Kind = Task::Kind;
// By kind, leg and micro-batch. An input gradient counts as a backward.
using Ends = std::map<std::tuple<Kind, int, int>, double>;

std::optional<double> ready_at(const Task& task, int legs, const Ends& ends, double message) {
  std::vector<std::pair<Kind, int>> needs;
  if (task.kind == Kind::kForward && task.leg > 0) needs = {{Kind::kForward, task.leg - 1}};
  if (task.kind == Kind::kWeightGradient) needs = {{Kind::kBackward, task.leg}};
  if (task.sends_gradient()) needs = {{Kind::kForward, task.leg}};
  if (task.sends_gradient() && task.leg + 1 < legs)
    needs.emplace_back(Kind::kBackward, task.leg + 1);
  double ready = 0;
  for (const auto& [kind, leg] : needs) {
    const auto found = ends.find({kind, leg, task.micro_batch});
    if (found == ends.end()) return std::nullopt;
    ready = std::max(ready, found->second + (leg == task.leg ? 0 : message));
  }
  return ready;
}

double cost_of(const Task& task, const TaskCosts& costs) {
  if (task.kind == Kind::kForward) return costs.forward;
  return (task.kind == Kind::kWeightGradient ? 0 : costs.input_gradient) +
         (task.kind == Kind::kInputGradient ? 0 : costs.weight_gradient);
}

int most_live_in(const std::vector<Task>& tasks) {
  int live = 0;
  int most = 0;
  for (const Task& task : tasks) {
    if (task.kind == Kind::kForward) most = std::max(most, ++live);
    if (task.kind == Kind::kBackward || task.kind == Kind::kWeightGradient) --live;
  }
  return most;
}

}  // namespace

Simulation simulate(const Timetable& timetable, const TaskCosts& costs) {
  const std::size_t stages = timetable.stages.size();
  Simulation result{.times = std::vector<std::vector<Simulation::Time>>(stages), .most_live = {}};
  Ends ends;
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (std::size_t stage = 0; stage < stages; ++stage) {
      std::vector<Simulation::Time>& times = result.times[stage];
      while (times.size() < timetable.stages[stage].size()) {
        const Task& task = timetable.stages[stage][times.size()];
        const std::optional<double> ready = ready_at(task, timetable.legs, ends, costs.message);
        if (!ready) break;
        const double begin = std::max(*ready, times.empty() ? 0 : times.back().end);
        const double slowness = costs.slowness.empty() ? 1 : costs.slowness[stage];
        times.push_back({begin, begin + (slowness * cost_of(task, costs))});
        ends[{task.sends_gradient() ? Kind::kBackward : task.kind, task.leg, task.micro_batch}] =
            times.back().end;
        has_moved = true;
      }
    }
  }
  std::string stuck;
  double busiest = 0;
  for (std::size_t stage = 0; stage < stages; ++stage) {
    const std::vector<Task>& tasks = timetable.stages[stage];
    double busy = 0;
    for (const auto& [begin, end] : result.times[stage]) {
      busy += end - begin;
      result.span = std::max(result.span, end);
    }
    busiest = std::max(busiest, busy);
    result.most_live.push_back(most_live_in(tasks));
    if (const std::size_t done = result.times[stage].size(); done < tasks.size())
      absl::StrAppend(&stuck, "\n  stage ", stage, " waits at ", tasks[done].label(), " of leg ",
                      tasks[done].leg);
  }
  if (!stuck.empty()) throw Error("the pipeline's schedule has a deadlock:" + stuck);
  if (busiest > 0) result.bubble = (result.span - busiest) / busiest;
  return result;
}

}  // namespace lockstep::internal
