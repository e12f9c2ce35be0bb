// Deferred initialisation. While a constructor runs, the fallback sees all of its operators. Each
// does run, so the random generator advances as usual, but a large result then keeps only its
// lineage. Just the latest operator's large tensors stay in memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <vector>

#include <optional>
#include "absl/functional/function_ref.h"
#include "lockstep/fsdp/deferred/lineage.h"

namespace lockstep::internal {

// Records the operators of `construct`, which returns the tensors that are to stay deferred.
// With `is_for_load`, large random fills only advance the generator, and what is done with them
// element by element is put off too.
void record_construction(const std::function<std::vector<at::Tensor>()>& construct,
                         bool is_for_load);

bool is_recording();
// For the fallback, while this thread is_recording(). `run` runs the operator on `stack`.
void record_operator(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack,
                     absl::FunctionRef<void()> run);

// How to make a tensor, if it is deferred.
std::optional<LineageInput> lineage_of(const at::Tensor& tensor);

// Gives a tensor its values for good, if it is deferred.
void materialize(const at::Tensor& tensor);

}  // namespace lockstep::internal
