#include "lockstep/fsdp/dispatch/adaptation.h"

#include <ATen/ops/_unsafe_view.h>
#include <algorithm>

#include <utility>
#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/libtorch/autograd_bridge.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

thread_local bool is_paused = false;

std::optional<Viewed> adapted_weight(const at::Tensor& tensor) {
  std::optional<Viewed> viewed = viewed_parameter(tensor);
  return viewed && viewed->parameter().adapter ? viewed : std::nullopt;
}

std::array<at::Tensor, 2> halves_of(const Viewed& weight) {
  const std::vector<Parameter>& parameters = weight.model->layout.parameters;
  const Adapter& adapter = *weight.parameter().adapter;
  return {parameters[adapter.a].tensor, parameters[adapter.b].tensor};
}

// A slice's backward would copy the gradient.
at::Tensor part_of(const at::Tensor& matrix, int dimension, const Range& range) {
  return range.size() == matrix.size(dimension) ? matrix
                                                : matrix.slice(dimension, range.begin, range.end);
}

at::Tensor with_update(const at::Tensor& view) {
  const std::optional<Viewed> weight = adapted_weight(view);
  if (!weight) return view;
  const at::Tensor& matrix = weight->parameter().tensor;
  const auto [a, b] = halves_of(*weight);
  at::Tensor sum = matrix.add(weight->parameter().adapter->update(a, b));
  if (view.is_same(matrix)) return sum;
  return sum.as_strided(view.sizes(), view.strides(),
                        view.storage_offset() - matrix.storage_offset());
}

[[noreturn]] void refuse_custom_backward(const Viewed& weight) {
  throw Error(absl::StrCat("an autograd::Function uses '", weight.parameter().name,
                           "' in its backward, which would pass over its LoRA adapter. Give the "
                           "function weight.clone(), or leave the layer out of LoRA's targets"));
}

}  // namespace

Adaptation::Pause::Pause() : was_paused_(std::exchange(is_paused, true)) {}

Adaptation::Pause::~Pause() { is_paused = was_paused_; }

Adaptation::Adaptation(const OperatorTraits& traits, std::span<const c10::IValue> arguments,
                       Pins* pins) {
  const auto has_lora = [](const Pins::Group& group) {
    return group.model->settings.lora.has_value();
  };
  if (is_paused || traits.overwrites ||
      (pins != nullptr && std::ranges::none_of(pins->groups(), has_lora)))
    return;
  // Autograd has recorded the adapters' part by itself.
  const bool is_backward = is_in_backward();
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      const std::optional<Viewed> weight = adapted_weight(tensor);
      if (!weight) return;
      if (is_backward && is_in_custom_function()) refuse_custom_backward(*weight);
      if (is_backward) return;
      applies_ = true;
      if (pins == nullptr) return;
      for (const at::Tensor& half : halves_of(*weight)) pins->add(half);
    });
  }
  if (applies_) product_ = find_product(traits, arguments);
  if (product_ && !product_->matrix.parameter().adapter) product_.reset();
}

void Adaptation::replace_weights(std::span<c10::IValue> arguments) const {
  for (std::size_t i = 0; applies_ && i < arguments.size(); ++i) {
    if (!product_ || i != product_->weight) arguments[i] = map_tensors(arguments[i], with_update);
  }
}

void Adaptation::note_input(std::span<const c10::IValue> arguments) {
  if (product_) input_ = arguments[product_->input].toTensor();
}

void Adaptation::add_to_result(std::span<c10::IValue> results) const {
  if (!product_) return;
  const Adapter& adapter = *product_->matrix.parameter().adapter;
  const auto [a, b] = halves_of(product_->matrix);
  // A tied decoder multiplies by the weight the other way round.
  const bool is_forwards = product_->summed_dimension == adapter.input_dimension;
  const at::Tensor down = part_of(is_forwards ? a : b.t(), 0, product_->inputs);
  const at::Tensor up = part_of(is_forwards ? b : a.t(), 1, product_->outputs);
  const at::Tensor& result = results[0].toTensor();
  const at::Tensor sum = result.reshape({-1, up.size(1)})
                             .addmm(input_.reshape({-1, down.size(0)}).to(down.dtype()).mm(down),
                                    up, 1, adapter.scale * product_->factor);
  // No view, since nn::Linear adds its bias in place.
  results[0] = sum.dim() == result.dim() ? sum : at::_unsafe_view(sum, result.sizes());
}

}  // namespace lockstep::internal
