#include <ATen/ops/embedding.h>
#include <c10/util/accumulate.h>
#include <algorithm>

#include "lockstep/fsdp/cuts/rules/own_classes.h"
#include "lockstep/fsdp/cuts/rules/rules.h"
#include "lockstep/fsdp/libtorch/links.h"
#include "lockstep/fsdp/libtorch/saved_tensors.h"
#include "lockstep/fsdp/libtorch/split_product.h"

namespace lockstep::internal {
namespace {

at::Tensor sum_of_layer(const at::Tensor& terms, const AxisRef& axis, std::optional<Cut> tokens) {
  if (!tokens) tokens = cut_of_tokens(terms.sizes().slice(0, terms.dim() - 1), *axis);
  if (!tokens) return summed(terms, axis, /*is_spare=*/true);
  return wrap(summed_part(terms, axis, *tokens, /*is_spare=*/true), axis, tokens,
              terms.size(tokens->dimension));
}

// matmul reshapes an operand's leading dimensions into one, and backward keeps the result. `values`
// stand in for the operand.
at::Tensor as_kept(const at::Tensor& values, const at::Tensor& operand, const at::Tensor& other) {
  if (operand.dim() < 3 || !is_recorded(other)) return values;
  const std::int64_t leading = operand.dim() - (other.dim() > 2 ? 2 : 1);
  c10::DimVector folded(operand.sizes().slice(leading - 1));
  folded[0] = c10::multiply_integers(operand.sizes().slice(0, leading));
  return copied_as_whole(values, operand, folded);
}

// The weight's gradient has a node of its own, which runs while the input's is being summed.
at::Tensor by_columns(const TeamAxis::Shared& input, const at::Tensor& weight, bool is_weight) {
  if (!is_weight || input.turn == 0 || !is_recorded(weight)) return input.whole.matmul(weight);
  const auto to_weight = [saved = SavedTensor(input.whole), weight](const at::Tensor& gradient) {
    return weight_gradient(saved.get(), weight, gradient);
  };
  return with_late_input(product_for_input(input.whole, weight), weight, to_weight, input.turn);
}

// A bias must not be summed with the terms of a product, so it is added afterwards.
bool run_with_bias(const CutCall& call) {
  if (call.name() == "linear") {
    if (call.tensor(1).dim() != 2) return false;
    const at::Tensor product = call.tensor(0).matmul(call.tensor(1).t());
    call.answer(call.tensor(2).defined() ? product.add_(call.tensor(2)) : product);
    return true;
  }
  const at::Tensor bias = call.tensor(0);
  const double beta = call.find("beta")->toScalar().toDouble();
  const double alpha = call.find("alpha")->toScalar().toDouble();
  at::Tensor product = call.tensor(1).mm(call.tensor(2));
  if (alpha != 1) product = product.mul(alpha);
  if (beta != 0) product = bias.dim() < 2 ? product.add_(bias, beta) : product.add(bias, beta);
  call.answer(product);
  return true;
}

}  // namespace

bool run_product(const CutCall& call) {
  if (!call.op.schema().overload_name().empty()) return false;
  if (call.name() == "addmm" || call.name() == "linear") return run_with_bias(call);
  const at::Tensor left = call.tensor(0);
  const at::Tensor right = call.tensor(1);
  if (left.dim() == 0 || right.dim() < 2 || left.size(-1) != right.size(-2)) return false;
  const std::optional<Cut> a = call.cut_of(left);
  const std::optional<Cut> b = call.cut_of(right);
  // A cut weight stays where it is. Between activations, the left one's rows do.
  const bool is_weight = b && right.dim() == 2 && call.axis->kind() == TeamAxis::Kind::kTensor;
  const bool follows_right = is_weight || !a;
  const std::int64_t from_end =
      follows_right ? right.dim() - b->dimension : left.dim() - a->dimension;
  const Cut cut = follows_right ? *b : *a;
  const std::int64_t size = (follows_right ? right : left).size(cut.dimension);
  if (left.dim() == 1 && right.dim() > 2) return false;

  const auto as_right = [&](const at::Tensor& values) {
    // After a mere matrix, it is folded the other way round.
    return left.dim() > 2 ? as_kept(values, right, left) : values;
  };
  if (from_end == (follows_right ? 2 : 1)) {
    const at::Tensor columns = part_under(left, call.axis, cut.along(left.dim() - 1));
    const at::Tensor rows = part_under(right, call.axis, cut.along(right.dim() - 2));
    const at::Tensor terms = as_kept(columns, left, right).matmul(as_right(rows));
    const CutTensor* own = CutTensor::of(left);
    call.answer(is_weight
                    ? sum_of_layer(terms, call.axis, own != nullptr ? own->tokens : std::nullopt)
                    : summed(terms, call.axis, /*is_spare=*/true));
    return true;
  }
  at::Tensor part;
  if (from_end == 1) {
    TeamAxis::Shared input = share(left, call.axis);
    // A gathered input is a copy already.
    if (!a) input.whole = as_kept(input.whole, left, right);
    part = by_columns(input, as_right(part_of(right)), is_weight);
  } else {
    const at::Tensor rows = call.operand(left, cut, left.dim() - from_end);
    const at::Tensor columns =
        call.operand(right, cut, from_end == 2 ? -1 : right.dim() - from_end);
    part = as_kept(rows, left, right).matmul(as_right(columns));
  }
  call.answer(wrap(part, call.axis, cut.along(part.dim() - from_end), size));
  return true;
}

bool run_embedding(const CutCall& call) {
  enum Argument : std::uint8_t { kTable, kIndices, kPadding, kScalesByFrequency, kIsSparse };
  const std::span<c10::IValue> arguments = call.arguments();
  // A sharded parameter's gradient is dense in the end, and these moves take no other.
  arguments[kIsSparse] = false;
  if (arguments[kScalesByFrequency].toBool()) return false;
  const at::Tensor table = call.tensor(kTable);
  const at::Tensor indices = call.tensor(kIndices);
  const std::optional<Cut> cut = call.cut_of(table);
  if (!cut) {
    arguments[kTable] = shared(table, call.axis);
    arguments[kIndices] = part_of(indices);
    call.run_and_wrap(*call.cut_of(indices), indices.size(call.cut_of(indices)->dimension));
    return true;
  }
  if (cut->dimension != 0 || cut->groups > 1) return false;
  const OwnClasses own(make_whole(indices), *cut, table.size(0), *call.axis);
  const at::Tensor part = part_of(table);
  const std::int64_t padding = arguments[kPadding].toInt() - own.first;
  const at::Tensor rows =
      at::embedding(part, own.indices, padding >= 0 && padding < part.size(0) ? padding : -1);
  call.answer(
      sum_of_layer(rows.masked_fill(own.is_elsewhere.unsqueeze(-1), 0), call.axis, std::nullopt));
  return true;
}

}  // namespace lockstep::internal
