#pragma once

#include <ATen/core/Tensor.h>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/examples/transformer/data/batch.h"
#include "lockstep/examples/transformer/model/mixture.h"
#include "lockstep/examples/transformer/options.h"
#include "lockstep/examples/transformer/router_balance.h"
#include "lockstep/fsdp/pipeline_plan.h"
#include "lockstep/fsdp/shard_options.h"
#include "lockstep/tools/transformer/model_config.h"

namespace transformer {

/// Of the frozen weights that are kept in half precision, by their stored names.
using FrozenDtypes = std::map<std::string, c10::ScalarType>;

/// From the last norm's result to logits and losses.
struct Head {
  at::Tensor logits(const at::Tensor& hidden) const;
  /// The cross-entropy, summed over the targets. Its gradient includes the routers' loss.
  at::Tensor loss(const Routed& hidden, const lockstep::MicroBatch& batch) const;
  at::Tensor cross_entropy(const at::Tensor& hidden, const lockstep::MicroBatch& batch) const;

  at::Tensor weight;  ///< [vocabulary, width]
  std::optional<double> logit_cap;
  bool fused;
  std::shared_ptr<RouterBalance> balance;  ///< Null without experts.
};

/// A model of any family, before it is sharded.
struct Network {
  /// Builds fresh weights from libtorch's generator, and holds none of them. With `will_be_loaded`,
  /// only those are built that the load lacks.
  static Network build(const ModelConfig& config, const ModelOptions& options, bool will_be_loaded,
                       const FrozenDtypes& frozen);
  static bool is_block(const std::string& path, const torch::nn::Module& module);
  static bool is_in_block(const std::string& path) {
    return path.starts_with("transformer.h.") || path.starts_with("model.layers.");
  }

  std::shared_ptr<torch::nn::Module> module;
  /// To [batch, length, width], in the model's dtype.
  std::function<Routed(const lockstep::MicroBatch&)> backbone;
  /// The same in layers, but for the last norm, which the loss has.
  lockstep::PipelinePlan layers;
  std::function<at::Tensor(const at::Tensor&)> last_norm;
  Head head;
};

std::int64_t parameter_count(const std::vector<at::Tensor>& parameters);

/// A batch as a Network takes it. Its first tensor is the tokens. With `picks_targets`, prompts and
/// padding get no logits. Routers need the padding marked.
lockstep::MicroBatch micro_batch_of(const Batch& batch, c10::Device device, bool picks_targets,
                                    bool marks_padding);
/// One of [batch, length] tokens, with no targets.
lockstep::MicroBatch micro_batch_of(const at::Tensor& tokens);

}  // namespace transformer
