#include <ATen/WrapDimUtils.h>
#include <algorithm>
#include <numeric>
#include <vector>

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include "lockstep/fsdp/cuts/rules/rules.h"
#include "lockstep/fsdp/cuts/rules/scores.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

using Dimensions = std::vector<std::int64_t>;

// An operator that names none works along all.
Dimensions dimensions_of(const CutCall& call, std::int64_t count) {
  const c10::IValue* given = call.find(call.name() == "flip" ? "dims" : "dim");
  Dimensions dimensions;
  if (given != nullptr && given->isInt()) dimensions = {given->toInt()};
  if (given != nullptr && given->isIntList()) dimensions = given->toIntVector();
  at::maybe_wrap_dims(dimensions, count);
  if (!dimensions.empty()) return dimensions;
  dimensions.resize(count);
  std::iota(dimensions.begin(), dimensions.end(), 0);
  return dimensions;
}

// Takes whole runs, as queries, keys and values are taken from a fused product.
bool take_groups(const CutCall& call, const Cut& cut) {
  const at::Tensor input = call.tensor(0);
  const std::int64_t run = input.size(cut.dimension) / cut.groups;
  if (input.numel() == 0 || call.arguments()[2].isTensor()) return false;
  // The operator itself says which indices it takes.
  torch::jit::Stack indices(call.arguments().begin(), call.arguments().end());
  indices[0] = at::empty(input.sizes(), at::kMeta);
  call.op.callBoxed(indices);
  const std::int64_t stride = c10::multiply_integers(input.sizes().slice(cut.dimension + 1));
  bool are_runs = true;
  for_each_tensor(indices[0], [&](const at::Tensor& view) {
    are_runs &= view.numel() > 0 && view.size(cut.dimension) % run == 0 &&
                view.storage_offset() % (run * stride) == 0 && view.stride(cut.dimension) == stride;
  });
  if (!are_runs) return false;
  const at::Tensor part = part_of(input);
  const std::int64_t own = part.size(cut.dimension) / cut.groups;
  const auto wrapped = [&](const at::Tensor& piece) {
    const std::int64_t groups = piece.size(cut.dimension) / own;
    return wrap(piece, call.axis, Cut{cut.dimension, groups, cut.pieces}, groups * run);
  };
  Dimensions sizes;
  for_each_tensor(indices[0], [&](const at::Tensor& view) {
    sizes.push_back(view.size(cut.dimension) / run * own);
  });
  if (indices[0].isTensor()) {
    call.answer(wrapped(part.narrow(
        cut.dimension, indices[0].toTensor().storage_offset() / (run * stride) * own, sizes[0])));
  } else {
    call.answer(c10::fmap(part.split_with_sizes(sizes, cut.dimension), wrapped));
  }
  return true;
}

void run_softmax(const CutCall& call, const Cut& cut) {
  const at::Tensor input = call.tensor(0);
  const at::ScalarType dtype = call.find("dtype")->toOptional<at::ScalarType>().value_or(
      input.is_cpu() ? input.scalar_type() : dtype_under_autocast(input));
  const at::Tensor part = make_whole(part_of(input)).to(c10::promoteTypes(dtype, at::kFloat));
  const int members = call.axis->members();
  const at::Tensor totals = wrap(for_log_sum_exp(part).logsumexp(cut.dimension, /*keepdim=*/true),
                                 call.axis, Cut{cut.dimension, 1, members}, members);
  const at::Tensor logarithms =
      part.sub(shared(totals, call.axis).logsumexp(cut.dimension, /*keepdim=*/true));
  call.answer(wrap((call.name() == "softmax" ? logarithms.exp() : logarithms).to(dtype), call.axis,
                   cut, input.size(cut.dimension)));
}

bool run_along_the_cut(const CutCall& call, const Cut& cut) {
  const std::string_view name = call.name();
  if (name == "slice" || name == "narrow" || name == "chunk" || name.starts_with("split"))
    return take_groups(call, cut);
  if (name.ends_with("softmax")) {
    run_softmax(call, cut);
    return true;
  }
  if (name != "sum" && name != "mean") return false;
  const at::Tensor input = call.tensor(0);
  const at::Tensor part = part_of(input);
  call.arguments()[0] = part;
  call.run();
  at::Tensor term = call.results()[0].toTensor();
  if (name == "mean")
    term = term.mul(static_cast<double>(part.size(cut.dimension)) /
                    static_cast<double>(input.size(cut.dimension)));
  call.results()[0] = summed(term, call.axis, /*is_spare=*/true);
  return true;
}

}  // namespace

bool run_along(const CutCall& call) {
  const bool joins = call.arguments()[0].isList();
  const std::vector<at::Tensor> inputs =
      joins ? call.arguments()[0].toTensorVector() : std::vector{call.tensor(0)};
  const auto leader = std::ranges::find_if(
      inputs, [&](const at::Tensor& each) { return call.cut_of(each).has_value(); });
  if (leader == inputs.end()) return false;
  const at::Tensor& input = *leader;
  const Cut cut = *call.cut_of(input);
  const std::int64_t size = input.size(cut.dimension);
  const bool stacks = call.name() == "stack";
  const Dimensions dimensions = dimensions_of(call, input.dim() + (stacks ? 1 : 0));
  if (!stacks && std::ranges::count(dimensions, cut.dimension) > 0)
    return !joins && run_along_the_cut(call, cut);

  const auto is_alike = [&](const at::Tensor& each) {
    return each.dim() == input.dim() && each.size(cut.dimension) == size;
  };
  const bool gathers = call.name() == "gather";
  if (!std::ranges::all_of(inputs, is_alike) || (gathers && !is_alike(call.tensor(2))))
    return false;
  const auto to_part = [&](const at::Tensor& each) { return part_under(each, call.axis, cut); };
  call.arguments()[0] = map_tensors(call.arguments()[0], to_part);
  if (gathers) {
    call.arguments()[2] = to_part(call.tensor(2));
  } else {
    call.share_from(1);
  }
  call.run();
  const std::int64_t ahead =
      std::ranges::count_if(dimensions, [&](std::int64_t each) { return each <= cut.dimension; });
  for (c10::IValue& result : call.results()) {
    result = map_tensors(result, [&](const at::Tensor& part) {
      const std::int64_t shift = part.dim() == input.dim() ? 0 : ahead;
      return wrap(part, call.axis, cut.along(cut.dimension + (stacks ? shift : -shift)), size);
    });
  }
  return true;
}

}  // namespace lockstep::internal
