#include "lockstep/fsdp/experts.h"

#include <ATen/ops/_unsafe_view.h>
#include <algorithm>
#include <set>
#include <utility>

#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/fsdp/cuts/moves.h"
#include "lockstep/fsdp/dispatch/product.h"
#include "lockstep/fsdp/dispatch/spread_experts.h"
#include "lockstep/fsdp/experts/local_run.h"
#include "lockstep/fsdp/libtorch/links.h"
#include "lockstep/operators/common.h"
#include "lockstep/operators/routing.h"

namespace lockstep {
namespace internal {
namespace {

struct Inputs {
  template <typename Change>
  Inputs changed(const Change& change) const {
    at::Tensor first = change(tokens);  // Teammates need one order.
    at::Tensor second = change(choices);
    return {std::move(first), std::move(second), change(gates)};
  }

  at::Tensor tokens;
  at::Tensor choices;
  at::Tensor gates;
};

at::Tensor with_gradient_times(const at::Tensor& tensor, double factor) {
  if (factor == 1) return tensor;
  return linked(tensor, tensor,
                [factor](const at::Tensor& gradient) { return gradient.mul(factor); });
}

// Where the tokens are cut along this axis, if each rank has whole ones.
std::optional<Cut> cut_of_tokens(const at::Tensor& tokens, const TeamAxis& axis) {
  const CutTensor* own = CutTensor::on(axis, tokens);
  return own != nullptr && own->cut && own->cut->dimension + 1 < tokens.dim() ? own->cut
                                                                              : std::nullopt;
}

// One call of a layer. It takes the cuts off the tokens, the context's first.
class Mixture {
 public:
  explicit Mixture(const ExpertsImpl& layer)
      : layer_(layer), sharded_(viewed_parameter(layer.weights().front().values)) {}

  at::Tensor run(Inputs inputs) {
    if (!sharded_) return on_plain(inputs.changed(make_whole));
    const PagedModel& model = *sharded_->model;
    const MixedPrecisionPolicy& policy =
        model.settings.units[model.layout.flat_of(sharded_->index).unit].precision;
    if (policy.param_dtype() && policy.cast_forward_inputs())
      inputs.tokens = inputs.tokens.to(*policy.param_dtype());
    const at::Tensor result = along_context(inputs);
    return policy.output_dtype() ? result.to(*policy.output_dtype()) : result;
  }

 private:
  bool is_spread() const { return sharded_ && sharded_->parameter().is_spread; }

  at::Tensor on_parts(const Inputs& inputs, const AxisRef& axis, const Cut& cut,
                      at::Tensor (Mixture::*next)(const Inputs&)) {
    const at::Tensor part = (this->*next)(
        inputs.changed([&](const at::Tensor& each) { return part_under(each, axis, cut); }));
    return wrap(part, axis, cut, inputs.tokens.size(cut.dimension));
  }

  at::Tensor along_context(const Inputs& inputs) {
    const AxisRef& axis = sharded_->model->context_axis;
    if (const std::optional<Cut> cut = cut_of_tokens(inputs.tokens, *axis)) {
      // The parameters' reduce takes the mean over this axis, where these are terms of a sum.
      weights_factor_ = axis->members();
      return on_parts(inputs, axis, *cut, &Mixture::along_tensor);
    }
    return along_tensor(
        inputs.changed([&](const at::Tensor& each) { return whole_along(each, *axis); }));
  }

  // Spread experts sum their gradients over these teammates, so each brings its own tokens. Other
  // experts are whole on each of them.
  at::Tensor along_tensor(const Inputs& inputs) {
    const AxisRef& axis = sharded_->model->tensor_axis;
    if (!is_spread() || axis->members() == 1 || inputs.choices.numel() == 0)
      return on_plain(inputs.changed(make_whole));
    if (const std::optional<Cut> cut = cut_of_tokens(inputs.tokens, *axis))
      return on_parts(inputs, axis, *cut, &Mixture::on_plain);
    const Inputs flat =
        inputs.changed([](const at::Tensor& each) { return make_whole(each).flatten(0, -2); });
    const Cut cut = Cut::of(0, 1, flat.tokens.size(0), axis->members());
    return make_whole(on_parts(flat, axis, cut, &Mixture::on_plain))
        .unflatten(0, leading_sizes(inputs.tokens));
  }

  at::Tensor on_plain(const Inputs& inputs) {
    const auto [tokens, choices, gates] =
        inputs.changed([](const at::Tensor& each) { return each.flatten(0, -2); });
    const Routing routing = Routing::of(choices, layer_.weights().front().values.size(0));
    const at::Tensor given = with_gradient_times(tokens, 1 / weights_factor_);
    const at::Tensor rows = is_spread()
                                ? run_spread_experts(*sharded_, given, routing)
                                : apply_experts(layer_.function(), to_rows(given, routing),
                                                {layer_.weights(), read_counts(routing.counts)});
    // No view, so that the caller may add to it in place.
    std::vector<std::int64_t> shape = leading_sizes(inputs.tokens).vec();
    shape.push_back(rows.size(1));
    return at::_unsafe_view(to_tokens(with_gradient_times(rows, weights_factor_), routing, gates),
                            shape);
  }

  static at::IntArrayRef leading_sizes(const at::Tensor& tensor) {
    return tensor.sizes().slice(0, tensor.dim() - 1);
  }

  const ExpertsImpl& layer_;
  std::optional<Viewed> sharded_;
  double weights_factor_ = 1;  // For their gradients.
};

}  // namespace
}  // namespace internal

ExpertsImpl::ExpertsImpl(std::vector<ExpertWeight> weights, ExpertFunction function)
    : weights_(std::move(weights)), function_(std::move(function)) {
  const internal::Requirements require("Experts");
  require(!weights_.empty() && function_, "a weight and a function");
  std::set<std::string> stored_names;
  for (const auto& [name, values, stored_as] : weights_) {
    require(values.defined() && values.is_floating_point() && values.dim() >= 1 &&
                values.numel() > 0 && values.is_contiguous(),
            "contiguous floating-point values for '", name, "'");
    require(values.size(0) == weights_.front().values.size(0), "one number of experts, not ",
            weights_.front().values.size(0), " and ", values.size(0), " in '", name, "'");
    require(
        stored_as.size() <= 1 || (values.dim() >= 2 && values.size(1) % std::ssize(stored_as) == 0),
        "a second dimension of '", name, "' that divides among its ", stored_as.size(),
        " stored names");
    for (const std::string& stored : stored_as)
      require(stored_names.insert(stored).second, "the stored name '", stored, "' only once");
    register_parameter(name, values);
  }
}

at::Tensor ExpertsImpl::forward(const at::Tensor& tokens, const at::Tensor& choices,
                                const at::Tensor& gates) {
  const internal::Requirements require("Experts");
  require.floating(
      {{"its weights", weights_.front().values}, {"tokens", tokens}, {"gates", gates}});
  require(choices.defined() && choices.scalar_type() == at::kLong &&
              choices.device() == tokens.device(),
          "choices of int64, on ", tokens.device());
  require(tokens.dim() >= 2 && choices.dim() == tokens.dim() && choices.size(-1) > 0 &&
              choices.sizes() == gates.sizes() &&
              std::equal(tokens.sizes().begin(), tokens.sizes().end() - 1, choices.sizes().begin()),
          "tokens of [..., width], and choices and gates of [..., chosen], not ", tokens.sizes(),
          ", ", choices.sizes(), " and ", gates.sizes());
  return internal::Mixture(*this).run({tokens, choices, gates});
}

}  // namespace lockstep
