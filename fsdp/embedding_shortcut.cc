#include "lockstep/fsdp/embedding_shortcut.h"

#include <utility>

#include "lockstep/fsdp/autograd_bridge.h"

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
  std::shared_ptr<Engine> engine = PagedStorage::of(weight).engine();
  if (const std::optional<int> parameter = engine->layout().find(weight)) {
    engine_ = std::move(engine);
    parameter_ = *parameter;
    arguments[kSparse] = true;
  }
}

void EmbeddingShortcut::attach_to(const at::Tensor& output) const {
  if (!engine_) return;
  replace_first_gradient(
      output,
      [model = std::weak_ptr(engine_),
       parameter = parameter_](const at::Tensor& rows) -> at::Tensor {
        const std::shared_ptr<Engine> engine = model.lock();
        if (!engine || gradient_is_observed(engine->layout().parameters[parameter].tensor)) {
          return rows.to(at_least_float(rows.scalar_type())).to_dense().to(rows.scalar_type());
        }
        const Runtime::Lock lock(engine->runtime());
        engine->tracker().receive_part(parameter, rows);
        return {};
      });
}

}  // namespace lockstep::internal
