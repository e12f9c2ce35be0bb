// Small models in double precision, behind an interface that is quick to compile against.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/fsdp/shard_options.h"

namespace lockstep::testing {

// The same seed gives the same samples anywhere.
struct Batch {
  std::uint64_t seed = 0;
  std::int64_t items = 3;
  unsigned path = 0;  // For the branching model.
  // Is given the model's input, for context parallelism.
  std::function<at::Tensor(const at::Tensor&)> cut = std::identity();
};

struct TestModel {
  std::shared_ptr<torch::nn::Module> module;
  // Summed over the batch's items.
  std::function<at::Tensor(const Batch&)> loss;
  ShardOptions units;
  // If it has them, the same model for a Pipeline, and a batch for that.
  std::optional<PipelinePlan> layers{};
  std::function<MicroBatch(const Batch&)> micro_batch{};

  std::vector<std::string> parameter_names() const;
  std::vector<at::Tensor> parameters() const;
  std::vector<at::Tensor> buffers() const;
  at::Tensor parameter(const std::string& name) const;
  void zero_grad(bool set_to_none = true) const;
  void move_to(c10::Device device) const;
  void convert_to(at::ScalarType dtype) const;
};

// Each draws its weights from libtorch's global generator.
using ModelFactory = std::function<TestModel()>;

TestModel make_gpt();
TestModel make_transformer_encoder();
// These two have 6 heads, and a plan for 2, 3 or 6 ranks. Their input's dimension 1 is tokens.
TestModel make_vision_transformer(bool sequence_parallel);
TestModel make_encoder_decoder(bool sequence_parallel);
TestModel make_lstm();
// With BatchNorm, and a channels-last weight.
TestModel make_convolutional();
// Linear layers "0", "1", ..., a unit each, and no root.
TestModel make_mlp(int depth = 3, int width = 8);
// An input layer in the root, and residual blocks "0", "1", "2" with a LayerNorm. While it is not
// sharded, it casts its input as a MixedPrecisionPolicy would and recomputes nothing.
TestModel make_residual(bool recompute = false);
// Frozen blocks with trainable low-rank adapters.
TestModel make_lora(int depth);
// Parameters of shapes [], [1], [3], [5, 7] and [0].
TestModel make_odd_shapes();
// Uses a block twice, and a unit returns a view that the caller adds to in place.
TestModel make_reusing();
// A weight that is tied across two units, and a module that is registered in two places.
TestModel make_tied();

struct FusedModel {
  bool recomputes = false;
  bool keeps_products = false;    // While it recomputes.
  bool is_partly_frozen = false;  // The embedding, and so the head, and a norm's weight.
  bool sequence_parallel = true;
};
// Blocks "0" and "1" and a tied head, with all of the fused operators. While it is not sharded and
// is in double, it uses libtorch's plain ones. Its plan suits two ranks.
TestModel make_fused(FusedModel kind = {});

// An embedding, blocks "0" to "5" and a tied head, as a list of layers. Several tensors go from one
// to the next, and each batch has its own length. It has a plan for 2 or 3 ranks.
TestModel make_layered(FusedModel kind = {});

// A trunk, then whichever of these `Batch::path` selects. Each expert is a unit, and so is the
// tower. The heads share a unit.
TestModel make_branching(bool frozen_tower = false);
// The same, with a layer "wide" ahead of "second", and a plan that cuts the two.
struct CutModel {
  std::int64_t groups = 1;  // Of the 12 columns.
  bool sequence_parallel = true;
  bool frozen_tower = false;
  bool recomputes = false;  // Those layers.
};
TestModel make_cut(CutModel kind = {});

namespace path {
inline constexpr unsigned kHeadA = 1, kHeadB = 2, kHeadC = 4;
inline constexpr unsigned kFirstExpert = 8;  // And the next three bits.
inline constexpr unsigned kTower = 128, kTowerAgain = 256;
inline constexpr unsigned kEarlyExit = 512;  // After the trunk's first layer.
inline constexpr unsigned kCount = 1024;
}  // namespace path

// Standard normal values, on the CPU.
at::Tensor random_values(at::IntArrayRef sizes, std::uint64_t seed);

}  // namespace lockstep::testing
