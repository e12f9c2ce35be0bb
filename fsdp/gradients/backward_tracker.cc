#include "lockstep/fsdp/gradients/backward_tracker.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <utility>

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/fsdp/cuts/moves.h"

namespace lockstep::internal {
namespace {

std::shared_ptr<void> keep_alive(const std::weak_ptr<void>& alive) {
  if (std::shared_ptr<void> model = alive.lock()) return model;
  throw Error("backward reached a module whose ShardedModel has been destroyed");
}

}  // namespace

void require_float_master(const Layout& layout, int parameter) {
  if (!at::isReducedFloatingType(layout.flat_of(parameter).master_dtype)) return;
  throw Error(
      "'" + layout.parameters[parameter].name +
      "' was frozen and in half precision when it was sharded, so it has no float master to "
      "train. Freeze it after fully_shard instead");
}

void BackwardTracker::tap_parameters(std::weak_ptr<void> alive) {
  alive_ = std::move(alive);
  taps_.resize(context_.layout.parameters.size());
  for (int i = 0; i < context_.layout.parameter_count(); ++i) {
    const at::Tensor& tensor = context_.layout.parameters[i].tensor;
    if (!tensor.is_floating_point()) continue;
    taps_[i] = std::make_unique<GradientTap>(
        tensor, [this, i, alive = alive_](const at::Tensor& gradient) {
          const std::shared_ptr<void> model = keep_alive(alive);
          const Runtime::Lock lock(context_.runtime);
          receive(i, gradient);
        });
  }
}

void BackwardTracker::follow_caller() {
  const c10::Device device = context_.runtime.device();
  if (device.is_cpu()) return;
  const c10::Stream current = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  if (std::exchange(stream_, current) == current) return;
  for (int i = 0; i < std::ssize(taps_); ++i) {
    if (taps_[i]) taps_[i]->move_to_current_stream(context_.layout.parameters[i].tensor);
  }
}

void BackwardTracker::watch(int task) {
  if (!token_.expired()) return;
  // A Module::zero_grad() before this backward must take effect before its gradients do.
  context_.runtime.sequencer().catch_up();
  auto token = std::make_shared<int>();
  token_ = token;
  counted_ = false;
  awaited_.clear();
  after_graph_task([this, task, token, alive = alive_] {
    const std::shared_ptr<void> model = keep_alive(alive);
    const Runtime::Lock lock(context_.runtime);
    finish(task);
  });
}

void BackwardTracker::receive_part(int parameter, const at::Tensor& gradient) {
  watch(current_graph_task().value_or(-1));
  // libtorch too drops the gradient of a parameter that was frozen after the forward.
  if (!gradient.defined() || !context_.layout.parameters[parameter].tensor.requires_grad()) return;
  require_float_master(context_.layout, parameter);
  count_this_backward();
  ledger_.note_gradient(parameter);
  staging_.hold(parameter, gradient);
}

void BackwardTracker::receive(int parameter, const at::Tensor& gradient) {
  const std::optional<Cut>& cut = context_.layout.parameters[parameter].cut;
  const CutTensor* given = gradient.defined() ? CutTensor::of(gradient) : nullptr;
  if (given != nullptr && cut && given->cut == cut && given->axis == context_.tensor_axis &&
      gradient.use_count() == 1) {
    // By reference, or it would pass for one that somebody else has too, and be copied.
    receive_part(parameter, given->part);
  } else if (given != nullptr || (cut && gradient.defined())) {
    receive_part(parameter,
                 cut ? part_under(gradient, context_.tensor_axis, *cut) : make_whole(gradient));
  } else {
    receive_part(parameter, gradient);
  }
  const int flat = context_.layout.parameters[parameter].flat;
  if (!is_last_for_flat(current_graph_task().value_or(-1), flat)) return;
  pager_.finish_flat(flat);
  pass_on(flat);
}

// A stage that waits for its neighbour serves nobody, so a pipeline reduces in a meeting.
bool BackwardTracker::reduces_at_once() const {
  return requires_sync_ && context_.settings.strategy != Strategy::kZero1 &&
         context_.settings.pipeline.size() == 1;
}

void BackwardTracker::pass_on(int flat) {
  if (!staging_.has_unreduced(flat)) return;
  if (reduces_at_once()) {
    reducer_.request_reduce(flat, reach_);
  } else {
    staging_.accumulate(flat);
  }
}

void BackwardTracker::count_this_backward() {
  if (std::exchange(counted_, true)) return;
  on_backward_();
  ledger_.note_backward();
}

bool BackwardTracker::is_last_for_flat(int task, int flat) {
  const auto [entry, is_first] = awaited_.try_emplace({task, flat});
  if (is_first) {
    entry->second = static_cast<int>(std::ranges::count_if(
        context_.layout.flats[flat].parameters,
        [&](int parameter) { return taps_[parameter]->is_in_current_task(); }));
  }
  return --entry->second == 0;
}

void BackwardTracker::finish(int task) {
  token_.reset();
  pager_.finish_backward();
  // Whatever earlier backwards held back, for flats that this one did not reach.
  for (int flat = context_.layout.flat_count() - 1; flat >= 0; --flat) pass_on(flat);
  context_.runtime.sequencer().end_pass(task);
}

}  // namespace lockstep::internal
