#include "lockstep/fsdp/recomputation/segment.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/stack.h>
#include <algorithm>
#include <span>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/libtorch/autograd_bridge.h"
#include "lockstep/fsdp/libtorch/paged_storage.h"
#include "lockstep/fsdp/libtorch/plain_torchscript.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

using Stack = std::vector<c10::IValue>;

std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

std::vector<at::Tensor> tensors_in(std::span<const c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values)
    for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

std::int64_t versions_of(const std::vector<at::Tensor>& tensors) {
  std::int64_t sum = 0;
  for (const at::Tensor& tensor : tensors)
    sum += tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
  return sum;
}

// It still requires grad, so that the operators that use it save what they saved before.
at::Tensor without_graph(const at::Tensor& tensor) {
  at::Tensor leaf = tensor.tensor_data();
  if (tensor.requires_grad()) leaf.set_requires_grad(true);
  return leaf;
}

// Keeping one costs nothing, and lets a backward notice that a step has changed it.
bool is_parameter(const at::Tensor& tensor) {
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  return is_paged(tensor) || (base.is_leaf() && base.requires_grad());
}

[[noreturn]] void refuse_other_path() {
  throw Error(
      "a function given to lockstep::recompute ran other operators, or on other shapes, the second "
      "time");
}

}  // namespace

// The first run of a segment, or a repeat, while it is in progress on this thread. They nest.
class Segment::Run {
 public:
  Run(Segment& segment, WriteLog& log, bool is_repeat)
      : segment_(segment),
        is_repeat_(is_repeat),
        outer_(std::exchange(innermost, this)),
        logged_(log) {
    // A cast from autocast's cache would be saved in one run and not in the other.
    at::autocast::set_autocast_cache_enabled(false);
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() {
    at::autocast::set_autocast_cache_enabled(autocast_cached_);
    innermost = outer_;
  }

  void observe(const c10::OperatorHandle& op, const OperatorTraits& traits, Stack& stack,
               absl::FunctionRef<void()> run) {
    for (Run* each = this; each != nullptr; each = each->outer_) {
      if (!each->is_repeat_) each->segment_.ambience_.watch(arguments_of(op, stack));
    }
    const absl::Cleanup leave = [this, outer = std::exchange(operator_, op)] { operator_ = outer; };
    const bool only_computes = traits.written.empty() && !traits.training_flag &&
                               traits.kind != OperatorTraits::Kind::kNeedsNoBytes;
    if (!only_computes || std::ranges::count(segment_.kept_operators_, op.schema().name()) == 0) {
      run();
    } else if (is_repeat_) {
      skip(op, stack, run);
    } else {
      keep(op, stack, run);
    }
  }

  // What a repeat has saved, with the versions of that time.
  std::vector<Slot> take_saved() { return std::move(saved_); }

  static inline thread_local Run* innermost = nullptr;

 private:
  SavedTensorHooks::Unpack pack(const at::Tensor& tensor) {
    const Slot filled{tensor.tensor_data(), tensor._version(), is_parameter(tensor), operator_};
    if (is_repeat_) {
      saved_.push_back(filled);
      return [values = filled.tensor] { return values; };
    }
    const auto slot = std::make_shared<Slot>(filled);
    const bool has_shape = !tensor.is_nested();
    segment_.saves_.push_back({slot, has_shape ? tensor.sizes().vec() : std::vector<std::int64_t>(),
                               tensor.scalar_type()});
    return [segment = segment_.shared_from_this(), slot] { return segment->unpack(*slot); };
  }

  // What the operator saves stays, except for its arguments.
  void keep(const c10::OperatorHandle& op, Stack& stack, absl::FunctionRef<void()> run) {
    const Tensors arguments = tensors_in(arguments_of(op, stack));
    const std::size_t first_save = segment_.saves_.size();
    run();
    for (Save& save : std::span(segment_.saves_).subspan(first_save)) {
      const std::shared_ptr<Slot> slot = save.slot.lock();
      if (!slot || slot->stays) continue;
      const at::Tensor& saved = slot->tensor;
      const auto viewed = std::ranges::find_if(arguments, [&](const at::Tensor& argument) {
        // is_alias_of would ask a paged storage for its pointer.
        return saved.has_storage() && argument.has_storage() &&
               saved.storage().unsafeGetStorageImpl() ==
                   argument.storage().unsafeGetStorageImpl() &&
               saved.dtype() == argument.dtype();
      });
      slot->stays = viewed == arguments.end();
      if (slot->stays) continue;
      save.view = {static_cast<std::size_t>(viewed - arguments.begin()), saved.strides().vec(),
                   saved.storage_offset() - viewed->storage_offset()};
    }
    std::vector<c10::IValue> results;
    for (const c10::IValue& result : std::span(stack).last(op.schema().returns().size()))
      results.push_back(map_tensors(result, without_graph));
    const std::int64_t versions = versions_of(tensors_in(results));
    segment_.kept_calls_.push_back(
        {op, std::move(results), versions, segment_.saves_.size(), segment_.ambience_.now()});
  }

  void skip(const c10::OperatorHandle& op, Stack& stack, absl::FunctionRef<void()> run) {
    if (calls_skipped_ == segment_.kept_calls_.size() ||
        segment_.kept_calls_[calls_skipped_].op != op)
      refuse_other_path();
    const KeptCall& call = segment_.kept_calls_[calls_skipped_++];
    if (versions_of(tensors_in(call.results)) != call.versions) {
      run();  // Its results have been changed in place since.
      return;
    }
    const Tensors arguments = tensors_in(arguments_of(op, stack));
    while (saved_.size() < call.end_of_saves) {
      const Save& save = segment_.saves_[saved_.size()];
      Slot& slot = saved_.emplace_back();
      slot.saved_by = op;
      if (!save.view) continue;
      const at::Tensor argument = arguments.at(save.view->argument).tensor_data();
      slot.tensor = argument.as_strided(save.shape, save.view->strides,
                                        argument.storage_offset() + save.view->offset);
      slot.version = slot.tensor._version();
    }
    torch::jit::drop(stack, op.schema().arguments().size());
    for (const c10::IValue& result : call.results)
      stack.push_back(map_tensors(result, without_graph));
    call.afterwards.restore_generators();
  }

  Segment& segment_;
  bool is_repeat_;
  Run* outer_;
  bool autocast_cached_ = at::autocast::is_autocast_cache_enabled();
  std::vector<Slot> saved_;
  std::size_t calls_skipped_ = 0;
  std::optional<c10::OperatorHandle> operator_;  // In progress.
  PlainTorchScript same_operators_each_time_;
  WriteLog::Scope logged_;
  SavedTensorHooks hooks_{[this](const at::Tensor& tensor) { return pack(tensor); }};
};

Segment::Tensors Segment::run_first(const Tensors& inputs) {
  for (const at::Tensor& input : inputs) {
    const auto first =
        std::ranges::find_if(inputs, [&](const at::Tensor& other) { return other.is_same(input); });
    inputs_.push_back({SavedTensor(input), static_cast<std::size_t>(first - inputs.begin())});
  }
  const std::int64_t before = versions_of(inputs);
  Tensors outputs = [&] {
    const Run run(*this, writes_, /*is_repeat=*/false);
    return function_(inputs);
  }();
  if (versions_of(inputs) != before) {
    throw Error(
        "a function given to lockstep::recompute changed an input in place, so that it cannot be "
        "run again");
  }
  // Only now, since the function may have differentiated its own results.
  for (const Save& save : saves_) {
    const std::shared_ptr<Slot> slot = save.slot.lock();
    if (!slot) continue;
    // A repeat writes it again, which would pass for a change since it was saved.
    if (writes_.touches(slot->tensor)) slot->stays = false;
    if (!slot->stays) slot->tensor.reset();
  }
  return outputs;
}

void Segment::observe(const c10::OperatorHandle& op, const OperatorTraits& traits, Stack& stack,
                      absl::FunctionRef<void()> run) {
  const auto logged = [&] {
    WriteLog::observe(traits, arguments_of(op, stack), [&] {
      run();
      return std::span(stack).last(op.schema().returns().size());
    });
  };
  if (Run::innermost == nullptr) {
    run();
  } else {
    Run::innermost->observe(op, traits, stack, logged);
  }
}

at::Tensor Segment::unpack(Slot& slot) {
  const MutexLock lock(unpacking_);
  if (!slot.tensor.defined()) repeat();
  if (!slot.tensor.defined()) refuse_other_path();
  if (slot.tensor._version() != slot.version) {
    throw Error(
        "one of the tensors that a function under lockstep::recompute needs for its gradient has "
        "been "
        "modified by an inplace operation, or by a step");
  }
  // Otherwise autograd lets go of the slot itself, once the node has run.
  const bool empties = graph_is_retained() && !slot.stays && Run::innermost == nullptr;
  return empties ? std::exchange(slot.tensor, {}) : slot.tensor;
}

void Segment::repeat() {
  const Tensors inputs = detached_inputs();
  const absl::Cleanup restore = [present = ambience_.now()] { present.restore(); };
  const c10::AutoGradMode with_grad(true);
  const RecomputationScope recomputing;

  std::vector<Slot> saved;
  for (bool is_settled = false; !is_settled;) {
    WriteLog repeated = writes_.rewind();
    const absl::Cleanup undo = [&] { repeated.undo(); };
    ambience_.restore();
    {
      Run run(*this, repeated, /*is_repeat=*/true);
      function_(inputs);
      saved = run.take_saved();
    }
    // Backward must read what the function wrote, which is about to be undone.
    for (Slot& each : saved) {
      if (each.tensor.defined() && repeated.touches(each.tensor)) {
        each.tensor = each.tensor.clone();
        each.version = each.tensor._version();
      }
    }
    // If it skipped a write, it has read old values where the first run read new ones.
    is_settled = !writes_.forget_skipped_by(repeated);
  }

  if (saved.size() != saves_.size()) refuse_other_path();
  for (std::size_t i = 0; i < saved.size(); ++i) {
    const std::shared_ptr<Slot> slot = saves_[i].slot.lock();
    const at::Tensor& tensor = saved[i].tensor;
    if (slot && slot->saved_by != saved[i].saved_by) refuse_other_path();
    if (!slot || slot->stays || !tensor.defined()) continue;
    if (tensor.scalar_type() != saves_[i].dtype ||
        (!tensor.is_nested() && tensor.sizes() != at::IntArrayRef(saves_[i].shape)))
      refuse_other_path();
    slot->tensor = tensor;
    slot->version = saved[i].version;
  }
}

// Detached, so that what the function does to them, such as adding a hook, is not done twice.
Segment::Tensors Segment::detached_inputs() const {
  Tensors inputs;
  for (const auto& [saved, first_use] : inputs_) {
    const at::Tensor input = saved.get();
    inputs.push_back(first_use < inputs.size() ? inputs[first_use]
                     : input.defined()         ? without_graph(input)
                                               : input);
  }
  return inputs;
}

}  // namespace lockstep::internal
