#include "lockstep/fsdp/dispatch/pins.h"

#include <algorithm>
#include <functional>

#include "lockstep/fsdp/libtorch/autograd_bridge.h"

namespace lockstep::internal {

Pins::~Pins() {
  for (const Group& group : groups().first(pinned_groups_)) {
    const Runtime::Lock lock(group.model->runtime);
    for (const int unit : group.units) group.model->pager->unpin(unit);
    try {
      const Monitor::Unheard unheard;
      if (group.units.size() > 1) group.model->pager->evict_over_budget();
    } catch (const WorldError&) {  // NOLINT(bugprone-empty-catch)
      // The next call will throw it again.
    }
  }
}

void Pins::add(const at::Tensor& tensor) {
  const PagedStorage& storage = PagedStorage::of(tensor);
  if (storage.flat() == PagedStorage::kPlaceholders) Placeholders::refuse_use();
  std::shared_ptr<PagedModel> model = storage.model();
  const int unit = model->layout.flats[storage.flat()].unit;
  auto* group = std::ranges::find(groups_, model, &Group::model);
  if (group == groups_.end()) group = &groups_.emplace_back(std::move(model));
  if (std::ranges::find(group->units, unit) == group->units.end()) group->units.push_back(unit);
}

void Pins::acquire(Purpose purpose) {
  const std::optional<int> task = current_graph_task();
  const bool records_graph = c10::GradMode::is_enabled();
  for (const auto& [model, units] : groups_) {
    Runtime& runtime = model->runtime;
    const Runtime::Lock lock(runtime);
    Pager& pager = *model->pager;
    runtime.check();
    // Any thread may use what the training thread holds open, as an operator's workers do.
    const bool borrows = !task && !runtime.on_training_thread() &&
                         std::ranges::all_of(units, std::bind_front(&Pager::is_open, &pager));
    if (!borrows) check_thread(runtime);
    if (!borrows) runtime.streams().follow_caller();
    if (task) {
      model->tracker->watch(*task);
    } else if (!borrows && records_graph) {
      model->tracker->follow_caller();
    }
    for (const int unit : units) pager.pin(unit);
    ++pinned_groups_;
    if (borrows) continue;
    if (purpose == Purpose::kScope) {
      pager.start(units);
    } else {
      pager.make_ready(units, task ? Direction::kBackward : Direction::kForward);
    }
  }
}

void check_thread(const Runtime& runtime) {
  if (runtime.on_training_thread() || current_graph_task()) return;
  throw Error(
      "a sharded model was used by a thread other than the one that trains it, which is the last "
      "to "
      "have made a collective call. Give other threads a plain copy, made with "
      "ShardedModel::snapshot_into");
}

}  // namespace lockstep::internal
