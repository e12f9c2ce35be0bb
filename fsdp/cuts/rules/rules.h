// A rule runs an operator on parts. It returns false, having changed nothing, if it cannot with
// tensors that are cut as these are. To add one, write it beside its kind and list it in rules.cc.

#pragma once

#include "lockstep/fsdp/cuts/cut_call.h"

namespace lockstep::internal {

using Rule = bool (*)(const CutCall& call);

// Null if it has none.
Rule rule_for(const c10::OperatorHandle& op);

// If it writes, to its first argument alone, and then it leaves the result a part.
bool run_elementwise(const CutCall& call);
bool run_for_options(const CutCall& call);
bool run_norm(const CutCall& call);
bool run_rope(const CutCall& call);
bool run_equal(const CutCall& call);

bool run_reshape(const CutCall& call);
bool run_permutation(const CutCall& call);
bool run_expand(const CutCall& call);
// Of operators that work along the dimensions that an argument `dim` names.
bool run_along(const CutCall& call);

bool run_product(const CutCall& call);
bool run_embedding(const CutCall& call);

bool run_classification_loss(const CutCall& call);
bool run_fused_loss(const CutCall& call);
bool run_elementwise_loss(const CutCall& call);

bool run_attention(const CutCall& call);

// `values` stand in for `tensor`, as its part does. They are copied if reshaping the whole tensor
// to `sizes` takes a copy, even where their own strides need none. Otherwise a write to the
// reshaped tensor would reach the original.
at::Tensor copied_as_whole(const at::Tensor& values, const at::Tensor& tensor,
                           at::IntArrayRef sizes);

// Under sequence parallelism, how to cut a tensor whose leading dimensions have these sizes: along
// the longest.
std::optional<Cut> cut_of_tokens(at::IntArrayRef sizes, const TeamAxis& axis);

}  // namespace lockstep::internal
