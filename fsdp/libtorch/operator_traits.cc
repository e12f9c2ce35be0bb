#include "lockstep/fsdp/libtorch/operator_traits.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <string>
#include <unordered_map>

namespace lockstep::internal {
namespace {

using Kind = OperatorTraits::Kind;

Kind kind_of(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  if (name == "aten::_has_compatible_shallow_copy_type") return Kind::kSetData;
  if (name == "aten::set_") return Kind::kSet;
  if (name == "aten::zero_") return Kind::kZero;
  if (name == "aten::_lazy_clone") return Kind::kLazyClone;
  if (name == "aten::embedding_renorm_") return Kind::kRenormalise;
  if (name == "aten::record_stream") return Kind::kRecordStream;
  if (name == "aten::cudnn_is_acceptable") return Kind::kAskCudnn;
  if (name == "aten::_cudnn_rnn_flatten_weight") return Kind::kPackForCudnn;
  if (name == "aten::lstm" || name == "aten::gru" || name == "aten::rnn_tanh" ||
      name == "aten::rnn_relu") {
    return Kind::kRecurrent;
  }
  if (name == "aten::embedding" && schema.overload_name().empty()) return Kind::kEmbedding;
  if (op.hasTag(at::Tag::inplace_view)) {
    return name == "aten::detach_" ? Kind::kNeedsNoBytes : Kind::kReshapes;
  }
  if (name.starts_with("aten::_foreach_")) return Kind::kForeach;
  // A user's operator that returns an alias may still read its bytes.
  const bool returns_view = name.starts_with("aten::") && !schema.is_mutable() &&
                            !schema.returns().empty() &&
                            schema.returns().front().alias_info() != nullptr;
  if (returns_view || name == "aten::requires_grad_" || name == "aten::retain_grad") {
    return Kind::kNeedsNoBytes;
  }
  return Kind::kOrdinary;
}

OperatorTraits::Product product_of(const c10::FunctionSchema& schema) {
  using Product = OperatorTraits::Product;
  if (!schema.overload_name().empty()) return Product::kNone;
  if (schema.name() == "aten::mm" || schema.name() == "aten::matmul") return Product::kMatmul;
  if (schema.name() == "aten::addmm") return Product::kAddmm;
  return schema.name() == "aten::linear" ? Product::kLinear : Product::kNone;
}

OperatorTraits read_traits(const c10::OperatorHandle& op) {
  constexpr std::array kOverwriting{"aten::copy_", "aten::fill_", "aten::normal_", "aten::uniform_",
                                    "aten::zero_"};
  const std::string& operator_name = op.schema().name();
  OperatorTraits traits{
      .kind = kind_of(op),
      .product = product_of(op.schema()),
      .normalises = operator_name.ends_with("_norm"),
      .reads_dtypes = operator_name == "aten::type_as" || operator_name == "aten::result_type",
      .overwrites = std::ranges::count(kOverwriting, operator_name) > 0};
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = arguments[i].name();
    if (arguments[i].alias_info() != nullptr && arguments[i].alias_info()->isWrite()) {
      traits.written.push_back(i);
    } else if (name == "running_mean" || name == "running_var") {
      traits.statistics.push_back(i);
    } else if (name == "training" || name == "use_input_stats") {
      traits.training_flag = i;
    }
  }
  if (traits.statistics.empty()) traits.training_flag.reset();
  return traits;
}

}  // namespace

const OperatorTraits& traits_of(const c10::OperatorHandle& op) {
  // Node-based, as a caller holds its entry while nested operators add theirs.
  thread_local std::unordered_map<c10::OperatorHandle, OperatorTraits> known;
  auto found = known.find(op);
  if (found == known.end()) found = known.emplace(op, read_traits(op)).first;
  return found->second;
}

}  // namespace lockstep::internal
