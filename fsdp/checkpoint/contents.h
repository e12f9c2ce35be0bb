// Everything in a checkpoint is a named tensor, so one format and one set of checks serve all of
// it.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>
#include <vector>

#include "lockstep/fsdp/checkpoint/format/safetensors.h"
#include "lockstep/fsdp/layout/model_context.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {

// A tensor in the shape of a parameter, and sharded as that is.
struct ShardedEntry {
  std::string name;
  bool is_weight;  // It goes where transformers looks, not with the training state.
  ModelContext* context;
  int parameter;
  Slab owned;  // This rank's elements.

  const Parameter& shapes() const { return context->layout.parameters[parameter]; }
  TensorInfo info() const { return {name, owned.dtype(), shapes().whole_shape}; }
};

struct WholeEntry {
  std::string name;
  at::Tensor values;
  bool is_weight = false;
};

// What one rank brings to a save.
struct Contents {
  bool is_source = false;               // It is the first active rank.
  std::vector<ShardedEntry> sharded{};  // The same list on all ranks.
  std::vector<WholeEntry> shared{};     // Only the source's are stored. All have the weights.
  std::vector<WholeEntry> per_rank{};
  std::vector<WholeEntry> owned{};  // No other rank has these, so they keep their names.
};

// The first model's tensors have no prefix, and all else has one that this knows.
bool is_reserved(std::string_view name);
// The name under which a rank's own version of an entry is stored.
std::string rank_name(std::int64_t rank, std::string_view name);

at::Tensor tensor_of_bytes(std::string_view bytes);
std::string bytes_of(const at::Tensor& tensor);
bool is_finite(const at::Tensor& tensor);

}  // namespace lockstep::internal
