// How a model's adapters and frozen weights are stored. The functions that change Contents are
// collective, and are for the model whose tensors are its weights.

#pragma once

#include <string>

#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/fsdp/checkpoint/loading/tensor_store.h"

namespace lockstep::internal {

// Stores each adapted weight with its update added, and so `lora_b` as zeros.
void merge_adapters(ModelContext& model, Contents& contents);
// Moves all that trains to PEFT's files, in `folder` of the draft.
void move_to_adapter_files(ModelContext& model, const std::string& folder, Contents& contents);
// Keeps only a few values of each frozen parameter, by which a load knows the right ones.
void leave_out_frozen(ModelContext& model, Contents& contents);

// For any model. `prefix` is that of its tensors.
void note_lora_scale(const ModelContext& model, const std::string& prefix, Contents& contents);
void require_same_lora_scale(const ModelContext& model, const std::string& prefix,
                             const TensorStore& store);

bool lacks_frozen(const TensorStore& store);
// Throws unless this rank's part of the frozen parameters is as when they were left out.
void require_same_frozen(ModelContext& model, const TensorStore& store);

}  // namespace lockstep::internal
