#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <tuple>

#include "lockstep/operators/common.h"
#include "lockstep/operators/fused.h"
#include "lockstep/operators/logit_chunks.h"

namespace lockstep {
namespace internal {
namespace {

namespace autograd = torch::autograd;
using OptionalTensor = std::optional<at::Tensor>;

// With fewer rows, a CPU spends its time packing the weight for each chunk. More gain nothing.
constexpr std::int64_t kCpuLogitRows = 512;
constexpr std::int64_t kCpuLogitBytes = 256 << 20;
constexpr std::int64_t kCudaLogitBytes = 1 << 30;

const Requirements kRequire("linear_cross_entropy");

std::tuple<at::Tensor, at::Tensor, at::Tensor> gradients_of(
    const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
    const at::Tensor& target, std::int64_t ignore_index, double soft_cap,
    std::int64_t max_logit_bytes, WantedGradients wanted, const at::Tensor& row_weights) {
  const LinearLoss loss{input,    weight,         bias.value_or(at::Tensor()), target, ignore_index,
                        soft_cap, max_logit_bytes};
  return std::tuple_cat(evaluate(loss, wanted, row_weights).gradients);
}

// Gives each row's loss, and makes the logits again in backward, once it knows what each is worth.
struct LossByRow : autograd::Function<LossByRow> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const OptionalTensor& /*bias*/,
                            const LinearLoss* loss, WantedGradients wanted) {
    context->save_for_backward({input, weight, loss->bias, loss->target});
    context->saved_data["ignore_index"] = loss->ignore_index;
    context->saved_data["soft_cap"] = loss->soft_cap;
    context->saved_data["max_logit_bytes"] = loss->max_logit_bytes;
    context->saved_data["wanted"] = wanted;
    return evaluate(*loss, {}, {}).losses;
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    const autograd::variable_list saved = context->get_saved_variables();
    kRequire.first_derivative();
    auto& kept = context->saved_data;
    auto [to_input, to_weight, to_bias] =
        dispatch<gradients_of>("lockstep::linear_cross_entropy_backward", saved[0], saved[1],
                               OptionalTensor(saved[2]), saved[3], kept["ignore_index"].toInt(),
                               kept["soft_cap"].toDouble(), kept["max_logit_bytes"].toInt(),
                               kept["wanted"].to<WantedGradients>(), gradients[0].contiguous());
    return {to_input, to_weight, to_bias, {}, {}};
  }
};

// Gives their sum. Its gradients are known but for one factor, so the logits are made only once.
struct SummedLoss : autograd::Function<SummedLoss> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& /*input*/,
                            const at::Tensor& /*weight*/, const OptionalTensor& /*bias*/,
                            const LinearLoss* loss, WantedGradients wanted) {
    const auto [losses, gradients] = evaluate(*loss, wanted, {});
    context->save_for_backward({gradients.begin(), gradients.end()});
    return losses.sum();
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    autograd::variable_list results = context->get_saved_variables();
    kRequire.first_derivative();
    // With a dimension, it is not rounded to half precision before the multiplication.
    const at::Tensor factor = gradients[0].reshape({1});
    const bool is_one = factor.is_cpu() && factor.item<double>() == 1;
    for (at::Tensor& result : results) {
      if (!result.defined()) continue;
      if (autograd::get_current_graph_task_keep_graph()) result = result.clone();
      if (!is_one) result.mul_(factor);
    }
    results.resize(results.size() + 2);
    return results;
  }
};

std::int64_t default_logit_bytes(const at::Tensor& weight) {
  if (!weight.is_cpu()) return kCudaLogitBytes;
  return std::min(kCpuLogitBytes, kCpuLogitRows * logit_row_bytes(weight));
}

// Only on the CPU, where looking makes no host wait.
void check_targets(const LinearLoss& loss) {
  const std::int64_t classes = loss.weight.size(0);
  for (const std::int64_t target :
       std::span(loss.target.const_data_ptr<std::int64_t>(), loss.target.numel())) {
    kRequire(target == loss.ignore_index || (target >= 0 && target < classes), "targets from 0 to ",
             classes - 1, ", or ", loss.ignore_index, " to be ignored, not ", target);
  }
}

at::Tensor reduced_loss(const at::Tensor& input, const at::Tensor& weight,
                        const OptionalTensor& bias, const at::Tensor& target,
                        std::int64_t ignore_index, double soft_cap, std::int64_t max_logit_bytes,
                        std::int64_t reduction) {
  // As for linear(), autocast's dtype is the product's.
  const c10::DeviceType device = input.device().type();
  const auto operand = [&](const at::Tensor& tensor) {
    if (!tensor.defined() || !at::autocast::is_autocast_enabled(device)) return tensor;
    return tensor.scalar_type() == at::kDouble
               ? tensor
               : tensor.to(at::autocast::get_autocast_dtype(device));
  };
  const LinearLoss loss{operand(input).reshape({target.numel(), input.size(-1)}),
                        operand(weight),
                        operand(bias.value_or(at::Tensor())),
                        target.reshape({-1}).contiguous(),
                        ignore_index,
                        soft_cap,
                        max_logit_bytes};
  const at::ScalarType dtype = loss.input.scalar_type();
  for (const at::Tensor& other : {loss.weight, loss.bias}) {
    if (!other.defined()) continue;
    kRequire(other.scalar_type() == dtype, "one dtype, not ", dtype, " and ", other.scalar_type());
  }
  if (target.is_cpu()) check_targets(loss);

  const auto wants = [](const at::Tensor& tensor) {
    return c10::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad();
  };
  const WantedGradients wanted{wants(loss.input), wants(loss.weight), wants(loss.bias)};
  const OptionalTensor tracked_bias = bias ? OptionalTensor(loss.bias) : std::nullopt;
  if (reduction == at::Reduction::None) {
    return LossByRow::apply(loss.input, loss.weight, tracked_bias, &loss, wanted)
        .view(target.sizes());
  }
  // In fp16, small gradients survive only if the loss's scale is applied before they are rounded.
  at::Tensor sum =
      dtype == at::kHalf
          ? LossByRow::apply(loss.input, loss.weight, tracked_bias, &loss, wanted).sum()
          : SummedLoss::apply(loss.input, loss.weight, tracked_bias, &loss, wanted);
  if (reduction == at::Reduction::Sum) return sum;
  // As in libtorch, the mean of no targets is NaN, and its gradients are zero.
  const at::Tensor count = target.ne(ignore_index).sum();
  return sum.div(count.clamp_min(1)).masked_fill(count.eq(0), std::nan(""));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def(
      "linear_cross_entropy(Tensor input, Tensor weight, Tensor? bias, Tensor target, "
      "int ignore_index, float soft_cap, int max_logit_bytes, int reduction) -> Tensor",
      reduced_loss);
  library.def("linear_cross_entropy_backward", gradients_of);
}

}  // namespace internal

at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& target,
                                const LinearCrossEntropyOptions& options) {
  const internal::Requirements& require = internal::kRequire;
  require.floating({{"input", input}, {"weight", weight}});
  require(input.dim() > 0 && weight.dim() == 2 && weight.size(0) > 0 &&
              weight.size(1) == input.size(-1),
          "an input of [..., width] and a weight of [classes, width] with at least one class, not ",
          input.sizes(), " and ", weight.sizes());
  std::optional<at::Tensor> bias;
  if (options.bias().defined()) {
    bias = options.bias();
    require.floating({{"input", input}, {"bias", *bias}});
    require(bias->sizes() == weight.sizes().slice(0, 1), "a bias of [", weight.size(0), "], not ",
            bias->sizes());
  }
  const at::IntArrayRef rows = input.sizes().slice(0, input.dim() - 1);
  require(target.defined() && target.layout() == at::kStrided, "a dense tensor for target");
  require(target.scalar_type() == at::kLong && target.sizes() == rows &&
              target.device() == input.device(),
          "int64 targets of shape ", rows, " on ", input.device(), ", not ", target.scalar_type(),
          target.sizes(), " on ", target.device());
  const double soft_cap = options.soft_cap().value_or(0);
  require(!options.soft_cap() || (std::isfinite(soft_cap) && soft_cap > 0),
          "a positive soft_cap, not ", soft_cap);
  const std::int64_t max_logit_bytes =
      options.max_logit_bytes().value_or(internal::default_logit_bytes(weight));
  require(max_logit_bytes > 0, "a positive max_logit_bytes, not ", max_logit_bytes);
  require(options.reduction() < at::Reduction::END, "None, Mean or Sum for reduction");
  return internal::dispatch<internal::reduced_loss>(
      "lockstep::linear_cross_entropy", input, weight, bias, target, options.ignore_index(),
      soft_cap, max_logit_bytes, std::int64_t{options.reduction()});
}

}  // namespace lockstep
