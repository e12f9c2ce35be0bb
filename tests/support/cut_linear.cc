#include "lockstep/tests/support/cut_linear.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/custom_function.h>
#include <memory>

#include <ATen/TensorOperators.h>
#include "lockstep/fsdp/engine/paged_model.h"

namespace lockstep::testing {
namespace {

using torch::autograd::AutogradContext;
using Tensors = std::vector<at::Tensor>;

// Leads to the team, without being an input of the function.
struct Model {
  at::Tensor weight;
};

at::Tensor sum_over_team(const char* operation, const at::Tensor& values,
                         const at::Tensor& weight) {
  const std::shared_ptr<internal::PagedModel> model = internal::PagedStorage::of(weight).model();
  at::Tensor sum = values.clone(at::MemoryFormat::Contiguous);
  const internal::Runtime::Lock lock(model->runtime);
  model->team->communicate(operation, sum,
                           [sum](internal::Transport& team, internal::Stream stream) {
                             team.all_reduce(stream, sum.view(-1), ReduceOp::kSum);
                           });
  return sum;
}

struct SumInForward : torch::autograd::Function<SumInForward> {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& x, const Model& model) {
    return sum_over_team("cut_linear", x, model.weight);
  }
  static Tensors backward(AutogradContext* /*context*/, const Tensors& gradients) {
    return {gradients[0], {}};
  }
};

struct SumInBackward : torch::autograd::Function<SumInBackward> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const Model& model) {
    context->saved_data["weight"] = model.weight;
    return x.clone();
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    return {sum_over_team("cut_linear's backward", gradients[0],
                          context->saved_data["weight"].toTensor()),
            {}};
  }
};

}  // namespace

at::Tensor cut_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                      std::int64_t outputs, std::int64_t dimension) {
  if (!internal::is_paged(weight)) return at::linear(x.to(weight.dtype()), weight, bias);
  const internal::Settings& settings = internal::PagedStorage::of(weight).model()->settings;
  const std::int64_t size = dimension == 0 ? outputs : x.size(-1);
  const std::int64_t begin =
      size * settings.tensor.coordinate(settings.rank) / settings.tensor.size();
  const std::int64_t count = weight.size(dimension);
  const at::Tensor shared = SumInBackward::apply(x, Model{weight});
  if (dimension == 1)
    return SumInForward::apply(at::linear(shared.narrow(-1, begin, count), weight), Model{weight}) +
           bias;
  return SumInForward::apply(
      at::constant_pad_nd(at::linear(shared, weight, bias), {begin, size - begin - count}),
      Model{weight});
}

}  // namespace lockstep::testing
