#include "lockstep/fsdp/cuts/rules/rules.h"

#include <initializer_list>
#include <string>
#include <unordered_map>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"

namespace lockstep::internal {
namespace {

using Rules = absl::flat_hash_map<std::string, Rule>;

// For operators that libtorch makes of others.
bool run_as_its_steps(const CutCall& call) {
  call.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, call.stack);
  return true;
}

Rules list_rules() {
  Rules rules;
  const auto add = [&](Rule rule, std::initializer_list<std::string> names) {
    for (const std::string& name : names)
      rules[name.starts_with("lockstep::") ? name : "aten::" + name] = rule;
  };
  // Those that lack the tag.
  add(run_elementwise,
      {"__and__",     "__or__",      "_to_copy",    "alias",          "bernoulli",    "bernoulli_",
       "clone",       "contiguous",  "copy_",       "detach",         "dropout",      "dropout_",
       "elu",         "elu_",        "empty_like",  "fill_",          "floor_divide", "full_like",
       "gelu",        "gelu_",       "hardswish",   "hardtanh",       "hardtanh_",    "leaky_relu",
       "leaky_relu_", "log_sigmoid", "masked_fill", "masked_fill_",   "mish",         "normal_",
       "ones_like",   "rand_like",   "randn_like",  "relu",           "relu_",        "rsub",
       "silu",        "silu_",       "softplus",    "square",         "to",           "uniform_",
       "where",       "zero_",       "zeros_like",  "lockstep::gated"});
  add(run_for_options,
      {"new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros", "type_as"});
  add(run_norm, {"layer_norm", "rms_norm", "lockstep::rms_norm"});
  add(run_rope, {"lockstep::rope"});
  add(run_equal, {"equal"});
  add(run_as_its_steps, {"einsum", "moveaxis", "movedim", "numpy_T", "swapaxes", "swapdims"});
  add(run_reshape, {"_unsafe_view", "flatten", "reshape", "reshape_as", "squeeze", "unflatten",
                    "unsqueeze", "view", "view_as"});
  add(run_permutation, {"mT", "permute", "t", "transpose"});
  add(run_expand, {"expand", "expand_as"});
  add(run_along, {"all",
                  "amax",
                  "amin",
                  "any",
                  "argmax",
                  "argmin",
                  "cat",
                  "chunk",
                  "cumsum",
                  "flip",
                  "gather",
                  "index_select",
                  "linalg_vector_norm",
                  "log_softmax",
                  "logsumexp",
                  "max",
                  "mean",
                  "min",
                  "narrow",
                  "norm",
                  "repeat_interleave",
                  "select",
                  "slice",
                  "softmax",
                  "sort",
                  "split",
                  "split_with_sizes",
                  "stack",
                  "std",
                  "sum",
                  "topk",
                  "unbind",
                  "var"});
  add(run_product, {"addmm", "bmm", "linear", "matmul", "mm"});
  add(run_embedding, {"embedding"});
  add(run_classification_loss, {"cross_entropy_loss", "nll_loss", "nll_loss_nd"});
  add(run_fused_loss, {"lockstep::linear_cross_entropy"});
  add(run_elementwise_loss,
      {"binary_cross_entropy_with_logits", "huber_loss", "l1_loss", "mse_loss", "smooth_l1_loss"});
  add(run_attention, {"scaled_dot_product_attention", "lockstep::causal_attention"});
  return rules;
}

Rule find_rule(const c10::OperatorHandle& op) {
  static const absl::NoDestructor<Rules> rules(list_rules());
  if (const auto found = rules->find(op.schema().name()); found != rules->end())
    return found->second;
  return op.hasTag(at::Tag::pointwise) ? run_elementwise : nullptr;
}

}  // namespace

Rule rule_for(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<c10::OperatorHandle, Rule> known;
  const auto found = known.find(op);
  return found != known.end() ? found->second : known[op] = find_rule(op);
}

}  // namespace lockstep::internal
