#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

namespace internal {
class OptionsAccess;
}  // namespace internal

/// Each stage of a pipeline is given the same ones, though a tensor that it does not read may be
/// left out. Their shapes may all differ.
struct MicroBatch {
  /// The first layer's input.
  std::vector<at::Tensor> data{};
  std::vector<at::Tensor> target{};
  /// As for ShardedModel::backward: how many items the loss is summed over.
  double weight = 1;
};

enum class PipelineSchedule : std::uint8_t {
  kGPipe,        ///< All forwards, then all backwards.
  k1F1B,         ///< As fast, and holds no more micro-batches than there are stages.
  kInterleaved,  ///< 1F1B with several legs on each stage: less waiting, and more traffic.
  kZeroBubble,   ///< 1F1B that puts off the weights' gradients, to fill its waits with them.
};

/// A model as a list of layers and a loss, to be spread over the mesh's dimension "pipeline".
///
/// Each entry names the `modules` whose parameters it uses: patterns as in ShardOptions, which
/// match submodules or parameters. Every parameter must be named. One that is named on several
/// stages is tied, and has one summed gradient.
///
/// Stages are balanced by `cost`. By default that is the number of elements in those parameters, of
/// which the first layer's embeddings count a thirty-second, as they are only looked up.
class PipelinePlan {
 public:
  using Tensors = std::vector<at::Tensor>;
  /// Is given the results of the layer before. They may be undefined, on the host, or without a
  /// gradient.
  using Layer = std::function<Tensors(const Tensors&, const MicroBatch&)>;
  /// Returns the sum over the micro-batch's items.
  using Loss = std::function<at::Tensor(const Tensors&, const MicroBatch&)>;

  PipelinePlan& layer(std::vector<std::string> modules, Layer run,
                      std::optional<double> cost = std::nullopt) {
    layers_.push_back({std::move(modules), std::move(run), cost});
    return *this;
  }
  /// One that replaces the first tensor, and passes the others on.
  PipelinePlan& layer(std::vector<std::string> modules,
                      std::function<at::Tensor(const at::Tensor&)> run,
                      std::optional<double> cost = std::nullopt) {
    return layer(
        std::move(modules),
        [run = std::move(run)](Tensors tensors, const MicroBatch& /*micro_batch*/) {
          tensors.at(0) = run(tensors.at(0));
          return tensors;
        },
        cost);
  }
  PipelinePlan& loss(std::vector<std::string> modules, Loss run,
                     std::optional<double> cost = std::nullopt) {
    loss_ = {std::move(modules),
             [run = std::move(run)](const Tensors& tensors, const MicroBatch& micro_batch) {
               return Tensors{run(tensors, micro_batch)};
             },
             cost};
    return *this;
  }

  TORCH_ARG(PipelineSchedule, schedule) = PipelineSchedule::k1F1B;
  /// Under PipelineSchedule::kInterleaved. A *leg* is consecutive layers that one stage runs, and
  /// the stages take the legs in turn. Under the other schedules, each has one.
  TORCH_ARG(int, legs_per_stage) = 2;
  /// In place of balancing: how many entries each leg has. The loss counts as the last.
  TORCH_ARG(std::vector<int>, leg_sizes) = {};

 private:
  friend class internal::OptionsAccess;

  struct Entry {
    std::vector<std::string> modules;
    Layer run;
    std::optional<double> cost;
  };

  std::vector<Entry> layers_;
  Entry loss_;
};

}  // namespace lockstep
