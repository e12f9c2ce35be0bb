#include "lockstep/fsdp/dispatch/embedding_shortcut.h"

#include <utility>

#include "lockstep/fsdp/libtorch/autograd_bridge.h"

namespace lockstep::internal {
namespace {

enum Argument : std::uint8_t { kWeight, kIndices, kPaddingIndex, kScaleByFrequency, kSparse };

}  // namespace

EmbeddingShortcut::EmbeddingShortcut(std::span<c10::IValue> arguments) {
  const at::Tensor& weight = arguments[kWeight].toTensor();
  // On a GPU, adding sparse rows would make the host wait.
  if (!is_paged(weight) || !weight.is_cpu() || !weight.requires_grad() ||
      !c10::GradMode::is_enabled() || arguments[kScaleByFrequency].toBool() ||
      arguments[kSparse].toBool()) {
    return;
  }
  std::shared_ptr<PagedModel> model = PagedStorage::of(weight).model();
  if (const std::optional<int> parameter = model->layout.find(weight)) {
    model_ = std::move(model);
    parameter_ = *parameter;
    arguments[kSparse] = true;
  }
}

void EmbeddingShortcut::attach_to(const at::Tensor& output) const {
  if (!model_) return;
  replace_first_gradient(
      output,
      [weak = std::weak_ptr(model_), parameter = parameter_](const at::Tensor& rows) -> at::Tensor {
        const std::shared_ptr<PagedModel> model = weak.lock();
        if (!model || gradient_is_observed(model->layout.parameters[parameter].tensor)) {
          return rows.to(at_least_float(rows.scalar_type())).to_dense().to(rows.scalar_type());
        }
        const Runtime::Lock lock(model->runtime);
        model->tracker->receive_part(parameter, rows);
        return {};
      });
}

}  // namespace lockstep::internal
