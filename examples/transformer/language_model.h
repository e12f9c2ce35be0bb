#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <filesystem>
#include <map>
#include <optional>
#include "lockstep/examples/transformer/data/batch.h"
#include "lockstep/examples/transformer/data/dataset.h"
#include "lockstep/examples/transformer/model/packing.h"
#include "lockstep/examples/transformer/options.h"
#include "lockstep/fsdp/sharded_model.h"
#include "lockstep/tools/transformer/model_config.h"

namespace transformer {

/// Of the frozen weights that are kept in half precision, by their stored names.
using FrozenDtypes = std::map<std::string, c10::ScalarType>;

/// A sharded model that predicts the next token. The trainer knows architectures only through this.
/// Teammates make the same calls.
class LanguageModel {
 public:
  /// Collective. Builds fresh weights from libtorch's generator, and makes each block a unit that
  /// computes in `dtype`. With `will_be_loaded`, only those weights are built that the load lacks.
  static LanguageModel build(const ModelConfig& config, const ModelOptions& options,
                             c10::ScalarType dtype, const lockstep::World& world,
                             bool will_be_loaded, const FrozenDtypes& frozen = {});

  const lockstep::ShardedModel& sharded() const { return sharded_; }
  std::int64_t parameter_count() const;
  /// Collective. Loads the weights in `config.folder`, which may lack the adapters.
  void load_pretrained(const ModelConfig& config);

  /// Returns the cross-entropy summed over the batch's targets, on the device, for backward.
  at::Tensor training_loss(const Batch& batch);
  /// The same, without dropout or gradients.
  at::Tensor evaluation_loss(const Batch& batch);
  /// From [batch, length] tokens to [batch, length, vocabulary] floats, likewise.
  at::Tensor logits(const at::Tensor& tokens);
  /// Returns `prompt` and `count` tokens more, each drawn given at most `context` before it.
  Tokens generate(const Tokens& prompt, std::int64_t count, std::int64_t context);

 private:
  struct Network {
    std::shared_ptr<torch::nn::Module> module;
    /// From [batch, length] tokens to [batch, length, width], in the model's dtype.
    std::function<at::Tensor(const at::Tensor&, const Packing&)> backbone;
    /// [vocabulary, width]
    at::Tensor head;
    std::optional<double> logit_cap;
  };

  LanguageModel(Network network, const ModelOptions& options, const lockstep::World& world,
                const lockstep::ShardOptions& sharding);

  at::Tensor loss(const Batch& batch);
  Packing packing_of(const Batch& batch) const;
  at::Tensor logits_of(const at::Tensor& hidden) const;
  at::Tensor to_device(at::IntArrayRef tokens) const;

  Network network_;
  bool fused_;
  bool has_teammates_;
  lockstep::ShardedModel sharded_;
};

}  // namespace transformer
