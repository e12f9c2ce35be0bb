#include "lockstep/operators/routing.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/custom_function.h>
#include <tuple>

#include "lockstep/kernels/layer_kernels.h"
#include "lockstep/operators/common.h"

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;

struct ToRows : autograd::Function<ToRows> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& tokens,
                            const Routing& routing) {
    context->save_for_backward({routing.rows});
    return kernels::pick_rows(tokens.contiguous(), routing.tokens);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    Requirements("Experts").first_derivative();
    return {kernels::pick_rows(gradients[0].contiguous(), context->get_saved_variables()[0]), {}};
  }
};

struct ToTokens : autograd::Function<ToTokens> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& gates, const Routing& routing) {
    context->save_for_backward({rows, gates, routing.choices, routing.tokens, routing.rows});
    return kernels::pick_rows(rows, routing.rows, gates);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    Requirements("Experts").first_derivative();
    const autograd::variable_list saved = context->get_saved_variables();
    const auto& [rows, gates] = std::tie(saved[0], saved[1]);
    const Routing routing{saved[2], saved[3], saved[4], {}};
    const at::Tensor gradient = gradients[0].contiguous();
    autograd::variable_list results(3);
    if (context->needs_input_grad(0))
      results[0] =
          kernels::pick_rows(gradient, routing.tokens,
                             kernels::pick_rows(gates.view({gates.numel(), 1}), routing.choices));
    if (context->needs_input_grad(1))
      results[1] = kernels::dot_rows(gradient, rows, routing.rows).to(gates.scalar_type());
    return results;
  }
};

}  // namespace

Routing Routing::of(const at::Tensor& choices, std::int64_t experts) {
  // What is out of range, on either side, becomes `experts`.
  const at::Tensor all = choices.flatten().clamp(-1, experts).remainder_(experts + 1);
  const at::Tensor order = all.argsort(/*stable=*/true, 0);
  const at::Tensor numbers = at::arange(all.numel(), all.options());
  return {.choices = order.unsqueeze(1),
          .tokens = order.div(choices.size(1), "floor").unsqueeze(1),
          .rows = at::empty_like(order).scatter_(0, order, numbers).view(choices.sizes()),
          .counts =
              all.new_zeros({experts + 1}).scatter_add_(0, all, all.new_ones({1}).expand_as(all))};
}

std::vector<std::int64_t> read_counts(const at::Tensor& counts) {
  const at::Tensor on_host = counts.cpu();
  const std::int64_t experts = counts.size(-1) - 1;
  std::vector<std::int64_t> values;
  for (std::span rest(on_host.const_data_ptr<std::int64_t>(), on_host.numel()); !rest.empty();
       rest = rest.subspan(experts + 1)) {
    Requirements("Experts")(rest[experts] == 0, "choices from 0 to ", experts - 1, ", and ",
                            rest[experts], " are not");
    values.insert(values.end(), rest.begin(), rest.begin() + experts);
  }
  return values;
}

at::Tensor index_tensor(std::span<const std::int64_t> values, c10::Device device) {
  const at::Tensor on_host = at::tensor(at::IntArrayRef(values.data(), values.size()), at::kLong);
  return device.is_cpu() ? on_host : on_host.pin_memory().to(device, /*non_blocking=*/true);
}

at::Tensor to_rows(const at::Tensor& tokens, const Routing& routing) {
  return ToRows::apply(tokens, routing);
}

at::Tensor to_tokens(const at::Tensor& rows, const Routing& routing, const at::Tensor& gates) {
  return ToTokens::apply(rows.contiguous(),
                         gates.to(kernels::wide_dtype(rows.scalar_type())).contiguous(), routing);
}

}  // namespace lockstep::internal
