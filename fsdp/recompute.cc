#include "lockstep/fsdp/recompute.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/autograd_bridge.h"
#include "lockstep/fsdp/write_log.h"

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;
using Tensors = std::vector<at::Tensor>;

// What, besides its inputs, decides a function's results on one device.
class DeviceState {
 public:
  explicit DeviceState(c10::Device device)
      : device_(device),
        random_(generator().get_state()),
        autocast_(at::autocast::is_autocast_enabled(device.type())),
        autocast_dtype_(at::autocast::get_autocast_dtype(device.type())) {}

  c10::Device device() const { return device_; }

  void restore() const {
    generator().set_state(random_);
    at::autocast::set_autocast_enabled(device_.type(), autocast_);
    at::autocast::set_autocast_dtype(device_.type(), autocast_dtype_);
  }

 private:
  at::Generator generator() const { return at::globalContext().defaultGenerator(device_); }

  c10::Device device_;
  at::Tensor random_;
  bool autocast_;
  at::ScalarType autocast_dtype_;
};

struct Segment : torch::CustomClassHolder {
  Segment(TensorsFunction function, const Tensors& inputs) : function(std::move(function)) {
    watch(c10::kCPU);
    // The function may move its inputs to the GPU.
    const auto& cuda = at::detail::getCUDAHooks();
    if (cuda.hasCUDA() && cuda.hasPrimaryContext(cuda.getCurrentDevice())) {
      watch({c10::kCUDA, cuda.getCurrentDevice()});
    }
    for (const at::Tensor& input : inputs) {
      is_defined.push_back(input.defined());
      if (input.defined()) watch(input.device());
    }
  }

  void watch(c10::Device device) {
    if (std::ranges::count(states, device, &DeviceState::device) == 0) states.emplace_back(device);
  }

  // Autograd cannot be given undefined tensors, such as an absent mask, so they are put back here.
  Tensors call(at::TensorList defined, WriteLog& log) const {
    Tensors inputs;
    const auto* next = defined.begin();
    for (const bool present : is_defined) inputs.push_back(present ? *next++ : at::Tensor());
    // Autocast's cache would hand a cast that was made without a graph to the recomputation, and
    // would keep those of the recomputation past the next step.
    const absl::Cleanup restore = [cached = at::autocast::is_autocast_cache_enabled()] {
      at::autocast::set_autocast_cache_enabled(cached);
    };
    at::autocast::set_autocast_cache_enabled(false);
    const WriteLog::Scope logged(log);
    return function(inputs);
  }

  Tensors call_as_before(const Tensors& defined, WriteLog& log) const {
    std::vector<DeviceState> now;
    for (const DeviceState& state : states) now.emplace_back(state.device());
    const absl::Cleanup restore = [&] { std::ranges::for_each(now, &DeviceState::restore); };
    std::ranges::for_each(states, &DeviceState::restore);
    const c10::AutoGradMode with_grad(true);
    const internal::RecomputationScope recomputing;
    return call(defined, log);
  }

  TensorsFunction function;
  std::vector<bool> is_defined;
  std::vector<DeviceState> states;
  WriteLog writes;  // Of the first call.
};

struct Recompute : autograd::Function<Recompute> {
  // The anchor requires grad, so that backward comes here even if only parameters need it to.
  static Tensors forward(autograd::AutogradContext* context,
                         const c10::intrusive_ptr<Segment>& segment, const at::Tensor& /*anchor*/,
                         at::TensorList inputs) {
    context->saved_data["segment"] = c10::IValue::make_capsule(segment);
    context->save_for_backward(inputs.vec());
    context->set_materialize_grads(false);
    const auto versions = [&] {
      std::int64_t sum = 0;
      for (const at::Tensor& input : inputs) sum += input._version();
      return sum;
    };
    const std::int64_t before = versions();
    Tensors outputs = segment->call(inputs, segment->writes);
    if (versions() != before) {
      throw Error(
          "a function given to lockstep::recompute changed an input in place, so that it cannot "
          "be run again");
    }
    return outputs;
  }

  static Tensors backward(autograd::AutogradContext* context, const Tensors& output_gradients) {
    if (c10::GradMode::is_enabled() || !autograd::get_current_graph_task_exec_info()->empty()) {
      throw Error(
          "gradients pass through lockstep::recompute only in a plain backward(), not in "
          "autograd::grad, with chosen inputs or with create_graph");
    }
    Tensors inputs = context->get_saved_variables();
    for (at::Tensor& input : inputs) input = input.detach().requires_grad_(input.requires_grad());
    auto& segment = static_cast<Segment&>(*context->saved_data["segment"].toCapsule());
    WriteLog repeated = segment.writes.rewind();
    // Not before the backward, which may read what the function wrote.
    const absl::Cleanup undo = [&] { repeated.undo(); };
    Tensors outputs = segment.call_as_before(inputs, repeated);
    // It has then read old values where the first call read new ones.
    while (segment.writes.forget_skipped_by(repeated)) {
      repeated.undo();
      repeated = segment.writes.rewind();
      outputs = segment.call_as_before(inputs, repeated);
    }
    if (outputs.size() != output_gradients.size()) {
      throw Error(
          "a function given to lockstep::recompute returned another number of tensors the second "
          "time");
    }

    Tensors roots;
    Tensors seeds;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!output_gradients[i].defined() || !outputs[i].requires_grad()) continue;
      roots.push_back(outputs[i]);
      seeds.push_back(output_gradients[i]);
    }
    if (!roots.empty()) autograd::backward(roots, seeds);
    Tensors gradients(2);  // For the segment and the anchor.
    for (const at::Tensor& input : inputs) gradients.push_back(input.grad());
    return gradients;
  }
};

}  // namespace

Tensors recompute_list(TensorsFunction function, const Tensors& inputs) {
  if (!c10::GradMode::is_enabled()) return function(inputs);
  Tensors defined = inputs;
  std::erase_if(defined, [](const at::Tensor& input) { return !input.defined(); });
  return Recompute::apply(c10::make_intrusive<Segment>(std::move(function), inputs),
                          at::empty({0}).requires_grad_(), at::TensorList(defined));
}

}  // namespace lockstep::internal
