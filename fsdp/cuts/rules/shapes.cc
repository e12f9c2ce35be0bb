#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <algorithm>
#include <vector>

#include "lockstep/fsdp/cuts/rules/rules.h"

namespace lockstep::internal {
namespace {

using Sizes = std::vector<std::int64_t>;

Sizes sizes_after(const CutCall& call) {
  const at::Tensor input = call.tensor(0);
  if (call.name().ends_with("_as")) return at::infer_size(call.tensor(1).sizes(), input.numel());
  if (call.name().ends_with("view") || call.name() == "reshape")
    return at::infer_size(call.arguments()[1].toIntVector(), input.numel());
  torch::jit::Stack shapes(call.arguments().begin(), call.arguments().end());
  shapes[0] = at::empty(input.sizes(), at::kMeta);
  call.op.callBoxed(shapes);
  return shapes[0].toTensor().sizes().vec();
}

// One rule serves every reshape: as many runs lie ahead of the pieces as before.
std::optional<Cut> reshaped(at::IntArrayRef from, const Cut& cut, at::IntArrayRef to) {
  if (c10::multiply_integers(from) == 0) return std::nullopt;
  const std::int64_t runs = c10::multiply_integers(from.slice(0, cut.dimension)) * cut.groups;
  for (std::int64_t dimension = 0, ahead = 1; dimension < std::ssize(to);
       ahead *= to[dimension++]) {
    if (runs % ahead == 0 && ahead * to[dimension] % (runs * cut.pieces) == 0)
      return Cut{dimension, runs / ahead, cut.pieces};
  }
  return std::nullopt;
}

}  // namespace

at::Tensor copied_as_whole(const at::Tensor& values, const at::Tensor& tensor,
                           at::IntArrayRef sizes) {
  const bool is_view =
      tensor.is_contiguous() ||
      at::detail::computeStride(tensor.sizes(), tensor.strides(), sizes).has_value();
  return is_view ? values : values.clone(at::MemoryFormat::Contiguous);
}

std::optional<Cut> cut_of_tokens(at::IntArrayRef sizes, const TeamAxis& axis) {
  if (!axis.scatters_sums || sizes.empty()) return std::nullopt;
  const auto longest = std::max_element(sizes.rbegin(), sizes.rend());
  if (*longest < axis.members()) return std::nullopt;
  return Cut::of(sizes.rend() - longest - 1, 1, *longest, axis.members());
}

bool run_reshape(const CutCall& call) {
  const at::Tensor input = call.tensor(0);
  if (call.op.schema().overload_name() == "dtype") return false;
  const Sizes sizes = sizes_after(call);
  const std::optional<Cut> before = call.cut_of(input);
  if (!before) {
    call.answer(call.name() == "view_as" ? input.view(sizes) : input.reshape(sizes));
    return true;
  }
  const std::optional<Cut> cut = reshaped(input.sizes(), *before, sizes);
  if (!cut) return false;
  at::Tensor part = part_of(input);
  if (!call.name().starts_with("view")) part = copied_as_whole(part, input, sizes);
  const at::Tensor result =
      wrap(part.reshape(cut->part_shape(sizes, call.axis->member(), call.axis->members())),
           call.axis, cut, sizes[cut->dimension]);
  if (sizes.size() == 2 && sizes[1] == input.size(-1)) {
    const at::IntArrayRef rows = input.sizes().slice(0, input.dim() - 1);
    const std::optional<Cut> tokens =
        input.dim() == 2 ? CutTensor::of(input)->tokens : cut_of_tokens(rows, *call.axis);
    if (tokens) CutTensor::of(result)->tokens = reshaped(rows, *tokens, sizes.front());
  }
  call.answer(result);
  return true;
}

bool run_permutation(const CutCall& call) {
  const at::Tensor input = call.tensor(0);
  const Cut cut = *call.cut_of(input);
  const std::span<c10::IValue> arguments = call.arguments();
  std::int64_t moved = cut.dimension;
  if (call.name() == "permute") {
    Sizes order = arguments[1].toIntVector();
    at::maybe_wrap_dims(order, input.dim());
    moved = std::ranges::find(order, cut.dimension) - order.begin();
  } else if (input.dim() > 1) {
    if (arguments.size() == 3 && !arguments[1].isInt()) return false;
    const std::int64_t first =
        at::maybe_wrap_dim(arguments.size() == 3 ? arguments[1].toInt() : -2, input.dim());
    const std::int64_t second =
        at::maybe_wrap_dim(arguments.size() == 3 ? arguments[2].toInt() : -1, input.dim());
    if (moved == first || moved == second) moved = first + second - moved;
  }
  arguments[0] = part_of(input);
  call.run_and_wrap(cut.along(moved), input.size(cut.dimension));
  return true;
}

bool run_expand(const CutCall& call) {
  const at::Tensor input = call.tensor(0);
  Sizes sizes =
      call.name() == "expand" ? call.arguments()[1].toIntVector() : call.tensor(1).sizes().vec();
  const std::optional<Cut> cut = call.cut_of(input);
  if (!cut) {
    call.answer(input.expand(sizes));
    return true;
  }
  const std::int64_t moved = cut->dimension + std::ssize(sizes) - input.dim();
  const std::int64_t size = input.size(cut->dimension);
  if (moved < cut->dimension || (sizes[moved] != -1 && sizes[moved] != size)) return false;
  sizes[moved] = -1;
  call.answer(wrap(part_of(input).expand(sizes), call.axis, cut->along(moved), size));
  return true;
}

}  // namespace lockstep::internal
