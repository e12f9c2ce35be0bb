#include "lockstep/fsdp/dispatch/spread_experts.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/custom_function.h>
#include <algorithm>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/dispatch/pins.h"
#include "lockstep/fsdp/libtorch/autograd_bridge.h"
#include "lockstep/fsdp/libtorch/links.h"
#include "lockstep/fsdp/libtorch/private_graph.h"
#include "lockstep/kernels/layer_kernels.h"
#include "lockstep/operators/common.h"

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;

// What a forward saves, ahead of the weights.
enum Saved : std::uint8_t { kTokens, kRowsTokens, kRows, kCounts, kTicket, kWeights };

// As a saved tensor, a ticket lives just as long as the graph needs it. Under recomputation,
// backward gets that of the repeat.
at::Tensor as_tensor(const ExpertServer::Ticket& ticket) {
  return at::from_blob(
      const_cast<std::int64_t*>(ticket.get()), {}, [ticket](void* /*number*/) {}, at::kLong);
}

OrderForm form_for(const at::Tensor& tokens, at::ScalarType autocast) {
  return {.requesters = 1, .kind = {tokens.size(1), tokens.scalar_type(), autocast}};
}

int unit_of(const Viewed& weight) { return weight.model->layout.flat_of(weight.index).unit; }

struct SpreadExperts : autograd::Function<SpreadExperts> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& tokens,
                            at::TensorList weights, const Routing& routing, bool records) {
    const Viewed first = *viewed_parameter(weights.front());
    const PagedModel& model = *first.model;
    const at::ScalarType autocast =
        autocast_dtype(tokens.device().type()).value_or(at::ScalarType::Undefined);
    ExpertServer::Order order{form_for(tokens, autocast), tokens, routing};
    order.form.records = records;
    for (const at::Tensor& weight : weights)
      order.form.kind.trains.push_back(weight.requires_grad() ? 1 : 0);
    const auto [rows, ticket] = [&] {
      const Runtime::Lock lock(model.runtime);
      model.runtime.check();
      const std::optional<int> task = current_graph_task();
      if (task) {
        model.tracker->watch(*task);
      } else if (records) {
        model.tracker->follow_caller();
      }
      return model.experts->forward(unit_of(first), order,
                                    task ? Direction::kBackward : Direction::kForward);
    }();
    autograd::variable_list saved{tokens, routing.tokens, routing.rows, routing.counts,
                                  as_tensor(ticket)};
    saved.insert(saved.end(), weights.begin(), weights.end());
    context->save_for_backward(saved);
    context->saved_data["autocast"] = autocast;
    return rows;
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    Requirements("Experts").first_derivative();
    const autograd::variable_list saved = context->get_saved_variables();
    const Viewed first = *viewed_parameter(saved[kWeights]);
    const PagedModel& model = *first.model;
    ExpertServer::Order order{
        form_for(saved[kTokens], context->saved_data["autocast"].toScalarType()),
        saved[kTokens],
        {{}, saved[kRowsTokens], saved[kRows], saved[kCounts]},
        gradients[0]};
    order.form.wanted = {saved[kTicket].item<std::int64_t>()};
    for (std::size_t i = kWeights; i < saved.size(); ++i) {
      const Viewed weight = *viewed_parameter(saved[i]);
      const bool trains =
          context->needs_input_grad(1 + i - kWeights) && weight.parameter().tensor.requires_grad();
      if (trains && gradient_is_observed(weight.parameter().tensor)) {
        throw Error(absl::StrCat("the gradient of '", weight.parameter().name,
                                 "' is computed on other ranks, so no hook or autograd::grad can "
                                 "see it. Use full_gradient"));
      }
      if (trains) require_float_master(model.layout, weight.index);
      order.form.kind.trains.push_back(trains ? 1 : 0);
    }
    const Runtime::Lock lock(model.runtime);
    model.tracker->watch(*current_graph_task());
    if (std::ranges::count(order.form.kind.trains, 1) > 0) model.tracker->count_this_backward();
    order.form.reduces = model.tracker->reduces_at_once();
    order.form.reduces_replicas = model.tracker->reach() == Reducer::Reach::kEveryRank;
    autograd::variable_list results(saved.size() - kWeights + 3);
    results[0] = kernels::pick_rows(model.experts->backward(unit_of(first), order), saved[kRows]);
    return results;
  }
};

}  // namespace

at::Tensor run_spread_experts(const Viewed& weight, const at::Tensor& tokens,
                              const Routing& routing) {
  const PagedModel& model = *weight.model;
  check_thread(model.runtime);
  std::vector<at::Tensor> weights;
  {
    const Runtime::Lock lock(model.runtime);
    for (const int parameter : model.experts->parameters_of(unit_of(weight)))
      weights.push_back(model.layout.parameters[parameter].tensor);
  }
  const bool records = is_recorded(tokens) || std::ranges::any_of(weights, is_recorded);
  return SpreadExperts::apply(tokens.contiguous(), at::TensorList(weights), routing, records);
}

}  // namespace lockstep::internal
