#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "lockstep/examples/transformer/data/batch.h"
#include "lockstep/examples/transformer/data/dataset.h"
#include "lockstep/examples/transformer/network.h"
#include "lockstep/examples/transformer/options.h"
#include "lockstep/fsdp/pipeline.h"
#include "lockstep/fsdp/sharded_model.h"
#include "lockstep/tools/transformer/model_config.h"

namespace transformer {

/// A sharded model that predicts the next token. The trainer knows architectures only through this.
/// Teammates make the same calls.
class LanguageModel {
 public:
  /// Collective. Builds a Network, and makes each block a unit that computes in `dtype`.
  LanguageModel(const ModelConfig& config, const ModelOptions& options, c10::ScalarType dtype,
                const lockstep::World& world, bool will_be_loaded, const FrozenDtypes& frozen = {});

  const lockstep::ShardedModel& sharded() const { return sharded_; }
  std::int64_t parameter_count() const {
    return transformer::parameter_count(sharded_.parameters());
  }
  /// Of the blocks, and trained.
  std::vector<at::Tensor> block_matrices() const;
  /// Null without experts.
  RouterBalance* balance() const { return network_.head.balance.get(); }
  /// Collective. Loads the weights in `config.folder`, which may lack the adapters.
  void load_pretrained(const ModelConfig& config);

  /// Runs forward and backward. Returns the cross-entropy summed over all targets, as a double on
  /// the device.
  at::Tensor train(const std::vector<Batch>& batches, const lockstep::GradScaler& scaler);
  /// The same sum, without dropout or gradients.
  at::Tensor evaluate(const std::vector<Batch>& batches);
  /// From [batch, length] tokens to [batch, length, vocabulary] floats, likewise.
  at::Tensor logits(const at::Tensor& tokens);
  /// Returns `prompt` and `count` tokens more, each drawn given at most `context` before it.
  Tokens generate(const Tokens& prompt, std::int64_t count, std::int64_t context);

 private:
  std::vector<lockstep::MicroBatch> prepare(const std::vector<Batch>& batches) const;
  at::Tensor sum_of_losses(
      const std::vector<Batch>& batches,
      const std::function<void(const at::Tensor& loss, double weight)>& use) const;
  // In a pipeline, `use` runs on the last stage alone.
  at::Tensor from_logits(const at::Tensor& tokens,
                         const std::function<at::Tensor(const at::Tensor&)>& use) const;

  Network network_;
  bool is_cut_;
  lockstep::ShardedModel sharded_;
  std::optional<lockstep::Pipeline> pipeline_;
};

}  // namespace transformer
