#include "lockstep/fsdp/experts/expert_server.h"

#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/experts/local_run.h"
#include "lockstep/fsdp/libtorch/links.h"
#include "lockstep/fsdp/libtorch/private_graph.h"
#include "lockstep/fsdp/libtorch/unobserved.h"
#include "lockstep/kernels/layer_kernels.h"

namespace lockstep::internal {
namespace {

constexpr int kDtypes = static_cast<int>(at::ScalarType::NumOptions);

at::Tensor random_state(c10::Device device) {
  const at::Tensor on_host = at::globalContext().defaultGenerator(c10::kCPU).get_state();
  return device.is_cpu()
             ? on_host
             : at::cat({on_host, at::globalContext().defaultGenerator(device).get_state()});
}

at::Tensor no_rows(std::int64_t width, at::ScalarType dtype, c10::Device device) {
  return at::empty({0, width}, at::dtype(dtype).device(device));
}

}  // namespace

ExpertServer::ExpertServer(ModelContext& context, const UnitPlan& plan, Pager& pager,
                           Staging& staging, Reducer& reducer, Ledger& ledger)
    : context_(context),
      staging_(staging),
      reducer_(reducer),
      ledger_(ledger),
      weights_(context, pager),
      group_(context.runtime.group_for(
          "experts", ranks_along(context.runtime.rank(), {context.settings.expert}))) {
  for (const auto& [path, weights, function] : plan.experts) {
    Layer layer{function, {}, {}};
    for (const ExpertWeight& weight : weights) {
      layer.names.push_back(weight.name);
      layer.parameters.push_back(*context.layout.find(weight.values));
    }
    layers_.emplace(context.layout.flat_of(layer.parameters.front()).unit, layer);
  }
  const Settings& settings = context.settings;
  if (settings.pipeline.size() == 1) return;
  Runtime& runtime = context.runtime;
  const std::vector<int> ranks =
      ranks_along(settings.rank, {settings.replicate, settings.shard, settings.tensor});
  stage_ = std::make_unique<Channel>(static_cast<int>(ranks.size()), runtime.connect_part(ranks),
                                     runtime.monitor(), runtime.timeline());
}

std::pair<at::Tensor, ExpertServer::Ticket> ExpertServer::forward(int unit, const Order& order,
                                                                  Direction direction) {
  context_.require_values();
  at::Tensor rows;
  request(Action::kSendTokens, unit, order.form.kind, direction,
          [&] { rows = run_forward(unit, &order); });
  const auto ticket = std::make_shared<const std::int64_t>(forwards_);
  tickets_.push_back(ticket);
  return {rows, ticket};
}

at::Tensor ExpertServer::backward(int unit, const Order& order) {
  // Those that want the weights' gradients must not share a request with those that do not.
  const bool trains = std::ranges::count(order.form.kind.trains, 1) > 0;
  at::Tensor gradient;
  request(trains ? Action::kSendGradients : Action::kSendInputGradients, unit, order.form.kind,
          Direction::kBackward, [&] { gradient = run_backward(unit, &order); });
  return gradient;
}

void ExpertServer::serve(const Request& request) {
  const auto action = static_cast<Action>(request.action);
  if (action == Action::kPipelineWithExperts) {
    agree_on_pipeline({});
    end_pipeline();
  } else if (action == Action::kSendTokens) {
    run_forward(unit_of(request), nullptr);
  } else {
    run_backward(unit_of(request), nullptr);
  }
}

ExpertServer::PipelineWork ExpertServer::begin_pipeline(const PipelineWork& mine) {
  PipelineWork most;
  context_.runtime.sequencer().request(
      context_.request(Action::kPipelineWithExperts, 0, 0, Direction::kForward),
      [&] { most = agree_on_pipeline(mine); });
  is_in_pipeline_ = true;
  return most;
}

void ExpertServer::end_task() {
  context_.runtime.sequencer().serve_among(*stage_, /*finished=*/false);
}

void ExpertServer::end_pipeline() {
  is_in_pipeline_ = false;
  while (!context_.runtime.sequencer().serve_among(*stage_, /*finished=*/true)) {
  }
}

int ExpertServer::unit_of(const Request& request) {
  return static_cast<int>(request.subject / (kDtypes * kDtypes));
}

void ExpertServer::request(Action action, int unit, const OrderForm::Kind& kind,
                           Direction direction, absl::FunctionRef<void()> launch) {
  Sequencer& sequencer = context_.runtime.sequencer();
  // Ranks whose tokens differ in dtype or autocast take turns.
  const int subject = (((unit * kDtypes) + static_cast<int>(kind.dtype)) * kDtypes) +
                      static_cast<int>(kind.autocast);
  const Request wanted = context_.request(action, subject, unit, direction);
  if (!stage_) {
    sequencer.request(wanted, launch);
  } else if (is_in_pipeline_ && context_.layout.units[unit].is_here) {
    sequencer.request_among(*stage_, wanted, launch);
  } else {
    throw Error(absl::StrCat("the experts of ", context_.layout.units[unit].name,
                             " can run only there, in a layer of the Pipeline that names them"));
  }
}

ExpertServer::PipelineWork ExpertServer::agree_on_pipeline(const PipelineWork& mine) {
  const auto most = [](std::string_view first, std::string_view second) {
    const auto a = decode<PipelineWork>(first);
    const auto b = decode<PipelineWork>(second);
    return encode(
        PipelineWork{std::max(a.micro_batches, b.micro_batches), a.has_backward | b.has_backward});
  };
  return decode<PipelineWork>(context_.runtime.channel().fold(encode(mine), most, "a Pipeline"));
}

OrderForm ExpertServer::agree(int unit, const Order* order) {
  OrderForm mine = order != nullptr ? order->form : OrderForm();
  std::erase_if(tickets_, [](const auto& ticket) { return ticket.expired(); });
  for (const auto& each : tickets_) {
    if (const Ticket ticket = each.lock()) mine.alive.push_back(*ticket);
  }
  OrderForm all = merge_orders(stage_ ? *stage_ : context_.runtime.channel(), mine);
  if (all.has_other_kinds) {
    throw Error(absl::StrCat("ranks gave the experts of ", context_.layout.units[unit].name,
                             " tokens of different widths, or differ in which weights are frozen"));
  }
  std::erase_if(records_, [&](const auto& record) {
    return !std::ranges::binary_search(all.alive, record.first);
  });
  context_.streams.follow_caller();
  return all;
}

at::Tensor ExpertServer::run_forward(int unit, const Order* order) {
  const OrderForm form = agree(unit, order);
  if (form.requesters == 0) return {};  // An agenda has it, and nobody came.
  ++forwards_;
  weights_.start(unit);
  Record record = compute(unit, order, form, form.records);
  weights_.finish(unit);
  at::Tensor rows = record.exchange.from_experts(record.result.detach());
  if (form.records) records_.emplace(forwards_, std::move(record));
  return rows;
}

at::Tensor ExpertServer::run_backward(int unit, const Order* order) {
  const OrderForm form = agree(unit, order);
  if (form.requesters == 0) return {};
  weights_.start(unit);
  const auto found = form.wanted.size() == 1 ? records_.find(form.wanted.front()) : records_.end();
  const Record record = found != records_.end() && found->second.requesters == form.requesters
                            ? std::move(records_.extract(found).mapped())
                            : compute(unit, order, form, /*records=*/true);
  const at::Tensor& result = record.result;
  const at::Tensor gradient = record.exchange.to_experts(
      order != nullptr ? order->gradient
                       : no_rows(result.size(1), result.scalar_type(), result.device()));

  std::vector<at::Tensor> leaves{record.leaves.front()};
  std::vector<int> trained;
  for (std::size_t i = 0; i < form.kind.trains.size(); ++i) {
    if (form.kind.trains[i] == 0) continue;
    leaves.push_back(record.leaves[i + 1]);
    trained.push_back(layers_.at(unit).parameters[i]);
  }
  weights_.open(unit);
  const c10::impl::ExcludeDispatchKeyGuard weights_are_open(kPagingKey);
  std::vector<at::Tensor> gradients = differentiate(result, gradient, leaves);
  weights_.finish(unit);
  at::Tensor to_rows = record.exchange.from_experts(gradients.front());
  for (std::size_t i = 0; i < trained.size(); ++i) {
    ledger_.note_gradient(trained[i]);
    staging_.hold(trained[i], std::exchange(gradients[i + 1], {}));
  }
  pass_on(unit, form);
  return to_rows;
}

ExpertServer::Record ExpertServer::compute(int unit, const Order* order, const OrderForm& form,
                                           bool records) {
  const Layer& layer = layers_.at(unit);
  const c10::Device device = context_.runtime.device();
  const std::int64_t experts = context_.layout.parameters[layer.parameters.front()].whole_shape[0];
  Record record{form.requesters,
                {context_, group_,
                 order != nullptr ? order->routing.counts
                                  : at::zeros({experts + 1}, at::dtype(at::kLong).device(device))},
                {},
                {}};
  const at::Tensor own = order != nullptr ? kernels::pick_rows(order->tokens, order->routing.tokens)
                                          : no_rows(form.kind.width, form.kind.dtype, device);
  record.leaves.push_back(record.exchange.to_experts(own).requires_grad_(records));

  weights_.open(unit);
  const c10::impl::ExcludeDispatchKeyGuard weights_are_open(kPagingKey);
  std::vector<ExpertWeight> weights;
  for (std::size_t i = 0; i < layer.parameters.size(); ++i) {
    const at::Tensor box = context_.layout.parameters[layer.parameters[i]].paged_box.tensor_data();
    weights.push_back({layer.names[i], record.leaves.emplace_back(box.requires_grad_(
                                           records && form.kind.trains[i] != 0))});
  }
  const LocalExperts local(std::move(weights), record.exchange.local_counts());
  const bool autocasts = form.kind.autocast != at::ScalarType::Undefined;
  const auto run = [&](const at::Tensor& rows, bool with_grad) {
    // The function may write to its rows, as to any other activation.
    return run_privately(
        [&] { return apply_experts(layer.function, linked(rows, rows, std::identity()), local); },
        with_grad, device.type(), autocasts ? std::optional(form.kind.autocast) : std::nullopt);
  };
  const at::Tensor random_before = random_state(device);
  const at::Tensor& rows = record.leaves.front();
  record.result = run(rows, records);
  const Requirements require("Experts");
  // Another thread may have drawn them.
  require(
      random_state(device).equal(random_before) ||
          run(rows.clone(), false).allclose(run(rows.clone(), false), 1e-2, 0, /*equal_nan=*/true),
      "a function that draws no random numbers, once it is spread over ranks");
  require(depends_only_on(record.result, record.leaves),
          "a function that trains only the layer's own weights, once it is spread over ranks");
  return record;
}

void ExpertServer::pass_on(int unit, const OrderForm& form) {
  std::set<int> flats;
  for (std::size_t i = 0; i < form.kind.trains.size(); ++i) {
    if (form.kind.trains[i] != 0)
      flats.insert(context_.layout.parameters[layers_.at(unit).parameters[i]].flat);
  }
  const bool reaches_all = form.reduces_replicas || context_.replica_group.size() == 1;
  for (const int flat : flats) {
    if (form.reduces) {
      reducer_.reduce(flat,
                      reaches_all ? Reducer::Reach::kEveryRank : Reducer::Reach::kThisReplica);
    } else {
      staging_.accumulate(flat);
    }
  }
}

}  // namespace lockstep::internal
