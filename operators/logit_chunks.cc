#include "lockstep/operators/logit_chunks.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <vector>

#include "lockstep/kernels/kernels.h"
#include "lockstep/kernels/layer_kernels.h"

namespace lockstep::internal {
namespace {

// A GPU's fastest products need sizes and strides that are multiples of this.
constexpr std::int64_t kAlignment = 8;
// Up to this many chunks add to the weight's gradient in its own half precision, as micro-batches
// do in a plain model. More would lose their small terms, so they are summed in float.
constexpr std::int64_t kMostRoundedSums = 4;

std::int64_t divide_up(std::int64_t value, std::int64_t step) { return (value + step - 1) / step; }

struct Classes {
  std::int64_t begin;
  std::int64_t count;

  at::Tensor of(const at::Tensor& tensor, int dim) const {
    return tensor.narrow(dim, begin, count);
  }
};

// The last few of an odd number, such as GPT-2's 50,257, get products of their own.
std::vector<Classes> aligned_parts(std::int64_t classes) {
  const std::int64_t odd = classes % kAlignment;
  if (odd == 0 || odd == classes) return {{0, classes}};
  return {{0, classes - odd}, {classes - odd, odd}};
}

// As few chunks as fit, all about the same.
std::int64_t rows_per_chunk(std::int64_t rows, std::int64_t most) {
  if (most > kAlignment) most -= most % kAlignment;
  if (rows <= most) return std::max<std::int64_t>(rows, 1);
  const std::int64_t even = divide_up(rows, divide_up(rows, most));
  return std::min(most, divide_up(even, kAlignment) * kAlignment);
}

void multiply_into(at::Tensor out, const at::Tensor& left, const at::Tensor& right, bool adds) {
  if (out.dtype() != left.dtype()) {
    const kernels::Assignment sum{.out = out, .in = left.mm(right), .adds = adds};
    kernels::assign({&sum, 1});
  } else if (adds) {
    out.addmm_(left, right);
  } else {
    at::mm_out(out, left, right);
  }
}

void make_logits(const at::Tensor& logits, const at::Tensor& input, const LinearLoss& loss) {
  for (const Classes& part : aligned_parts(logits.size(1))) {
    at::Tensor out = part.of(logits, 1);
    const at::Tensor weight = part.of(loss.weight, 0).t();
    if (loss.bias.defined()) {
      at::addmm_out(out, part.of(loss.bias, 0), input, weight);
    } else {
      at::mm_out(out, input, weight);
    }
  }
}

}  // namespace

std::int64_t logit_row_bytes(const at::Tensor& weight) {
  return divide_up(weight.size(0), kAlignment) * kAlignment * weight.element_size();
}

LinearLossResult evaluate(const LinearLoss& loss, WantedGradients wanted,
                          const at::Tensor& row_weights) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const std::int64_t rows = loss.input.size(0);
  const std::int64_t classes = loss.weight.size(0);
  const at::TensorOptions options = loss.input.options();
  const at::TensorOptions wide = options.dtype(kernels::wide_dtype(loss.input.scalar_type()));
  const std::int64_t row_bytes = logit_row_bytes(loss.weight);
  const std::int64_t chunk_rows =
      rows_per_chunk(rows, std::max<std::int64_t>(1, loss.max_logit_bytes / row_bytes));

  LinearLossResult result{at::empty({rows}, wide), {}};
  auto& [to_input, to_weight, to_bias] = result.gradients;
  if (wanted[0]) to_input = at::empty(loss.input.sizes(), options);
  if (wanted[1]) {
    const bool is_long_sum = divide_up(rows, chunk_rows) > kMostRoundedSums;
    to_weight = at::empty(loss.weight.sizes(), is_long_sum ? wide : options);
    if (rows == 0) to_weight.zero_();
  }
  if (wanted[2]) to_bias = at::zeros({classes}, wide);
  const kernels::CrossEntropySettings settings{loss.ignore_index, loss.soft_cap,
                                               wanted[0] || wanted[1] || wanted[2]};

  at::Tensor buffer =
      at::empty({std::min(rows, chunk_rows), row_bytes / loss.weight.element_size()}, options);
  for (std::int64_t begin = 0; begin < rows; begin += chunk_rows) {
    const auto chunk_of = [&](const at::Tensor& tensor) {
      return tensor.defined() ? tensor.slice(0, begin, begin + chunk_rows) : tensor;
    };
    const at::Tensor input = chunk_of(loss.input);
    const at::Tensor logits = buffer.narrow(0, 0, input.size(0)).narrow(1, 0, classes);
    make_logits(logits, input, loss);
    kernels::cross_entropy(chunk_of(result.losses), logits, chunk_of(loss.target),
                           chunk_of(row_weights), settings);
    for (const Classes& part : aligned_parts(classes)) {
      const at::Tensor gradient = part.of(logits, 1);
      if (wanted[0]) {
        multiply_into(chunk_of(to_input), gradient, part.of(loss.weight, 0), part.begin > 0);
      }
      if (wanted[1]) multiply_into(part.of(to_weight, 0), gradient.t(), input, begin > 0);
    }
    if (wanted[2]) to_bias.add_(logits.sum(0));
  }
  buffer.reset();
  for (at::Tensor& gradient : result.gradients) {
    if (gradient.defined()) gradient = gradient.to(options);
  }
  return result;
}

}  // namespace lockstep::internal
