#include "lockstep/fsdp/gradients/placeholders.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {

// A placeholder's strides are zero, and its offset is its parameter's index.
Placeholders::Placeholders(const Layout& layout, std::weak_ptr<PagedModel> model,
                           c10::Device device)
    : layout_(layout),
      storage_(c10::make_intrusive<PagedStorage>(
          std::move(model), PagedStorage::kPlaceholders,
          static_cast<std::int64_t>(layout.parameters.size() * sizeof(double)), device)),
      states_(layout.parameters.size(), State::kAbsent) {}

void Placeholders::note_zeroed(const at::Tensor& placeholder) {
  const std::int64_t index = placeholder.storage_offset();
  if (placeholder.numel() != layout_.parameters.at(index).tensor.numel()) refuse_use();
  states_[index] = State::kZeroed;
}

std::vector<int> Placeholders::take_cleared() {
  for (const Parameter& parameter : layout_.parameters) {
    at::Tensor& grad = parameter.tensor.mutable_grad();
    if (grad.defined() && !is_paged(grad)) {
      grad.reset();
      throw Error(absl::StrCat("the grad() of sharded parameter '", parameter.name,
                               "' was assigned to, which has no effect. Gradients come from "
                               "backward; to change one, use register_hook on the parameter"));
    }
  }
  std::vector<int> cleared;
  for (int i = 0; i < layout_.parameter_count(); ++i) {
    const at::Tensor& tensor = layout_.parameters[i].tensor;
    at::Tensor& grad = tensor.mutable_grad();
    if (states_[i] == State::kZeroed || (states_[i] == State::kPlaced && !grad.defined())) {
      cleared.push_back(i);
    }
    if (!grad.defined() && tensor.requires_grad()) {
      grad = storage_->make_tensor(tensor.scalar_type(), tensor.sizes(),
                                   std::vector<std::int64_t>(tensor.dim(), 0), i);
    }
    states_[i] = grad.defined() ? State::kPlaced : State::kAbsent;
  }
  return cleared;
}

void Placeholders::refuse_use() {
  throw Error(
      "this gradient is sharded, and grad() is only a placeholder. In place of a torch::optim "
      "optimizer use lockstep::AdamW or lockstep::Optimizer::wrap, and in place of "
      "clip_grad_norm_ use ShardedModel::clip_grad_norm_. To read it, use "
      "ShardedModel::full_gradient");
}

}  // namespace lockstep::internal
