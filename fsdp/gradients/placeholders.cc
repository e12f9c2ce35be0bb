#include "lockstep/fsdp/gradients/placeholders.h"

#include <utility>

#include <algorithm>
#include <functional>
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
                               "backward; to change one, use ShardedModel::edit_gradient"));
    }
  }
  std::vector<int> cleared;
  for (int i = 0; i < layout_.parameter_count(); ++i) {
    const at::Tensor& tensor = layout_.parameters[i].tensor;
    at::Tensor& grad = tensor.mutable_grad();
    if (is_cleared(i)) cleared.push_back(i);
    if (!grad.defined() && tensor.requires_grad()) {
      grad = storage_->make_tensor(tensor.scalar_type(), tensor.sizes(),
                                   std::vector<std::int64_t>(tensor.dim(), 0), i);
    }
    states_[i] = grad.defined() ? State::kPlaced : State::kAbsent;
  }
  return cleared;
}

bool Placeholders::has_cleared() const {
  return std::ranges::any_of(all_indices(layout_.parameter_count()),
                             std::bind_front(&Placeholders::is_cleared, this));
}

bool Placeholders::is_cleared(int parameter) const {
  return states_[parameter] == State::kZeroed ||
         (states_[parameter] == State::kPlaced &&
          !layout_.parameters[parameter].tensor.grad().defined());
}

void Placeholders::refuse_use() {
  throw Error(
      "this gradient is sharded, and grad() is only a placeholder. In place of a torch::optim "
      "optimizer use lockstep::AdamW or lockstep::Optimizer::wrap. To clip it, use "
      "ShardedModel::clip_grad_norm_ or clip_grad_value_; to read it, ShardedModel::full_gradient; "
      "and to change it, ShardedModel::edit_gradient");
}

}  // namespace lockstep::internal
