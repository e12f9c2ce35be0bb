// Everything in a checkpoint is a named tensor, so one format and one set of checks serve all of
// it.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>
#include <vector>

#include <functional>
#include <map>
#include <optional>
#include "lockstep/fsdp/checkpoint/format/safetensors.h"
#include "lockstep/fsdp/checkpoint/slices.h"
#include "lockstep/fsdp/layout/model_context.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {

// A tensor in the shape of a parameter, and sharded as that is.
struct ShardedEntry {
  std::string name;
  bool is_weight;  // It goes where transformers looks, not with the training state.
  ModelContext* context;
  int parameter;
  Slab owned;                                    // This rank's elements.
  std::optional<at::ScalarType> stored_dtype{};  // By default, that of `owned`.
  // Given some of its elements on the host, returns what to store in their place.
  std::function<at::Tensor(const at::Tensor&, const Range&)> change{};
  std::optional<Slice> slice{};  // If it is only that.

  const Parameter& shapes() const { return context->layout.parameters[parameter]; }
  TensorInfo info() const {
    return {name, stored_dtype.value_or(owned.dtype()),
            slice ? slice->shape : shapes().whole_shape};
  }
  Range range() const { return slice ? slice->range : Range{0, shapes().whole_size()}; }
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
  // The source's. Safetensors files with what they hold, and other files, by path.
  std::map<std::string, std::vector<WholeEntry>> tensor_files{};
  std::map<std::string, std::string> files{};
  bool has_training_state = true;
};

// The first model's tensors have no prefix, and all else has one that this knows.
bool is_reserved(std::string_view name);
// The name under which a rank's own version of an entry is stored.
std::string rank_name(std::int64_t rank, std::string_view name);

// Throws unless a file of the user's may have this path within the folder.
void check_file_name(const std::string& path);

at::Tensor tensor_of_bytes(std::string_view bytes);
std::string bytes_of(const at::Tensor& tensor);
bool is_finite(const at::Tensor& tensor);

}  // namespace lockstep::internal
