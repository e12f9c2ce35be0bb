#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "lockstep/fsdp/experts/expert_weights.h"
#include "lockstep/fsdp/experts/order_form.h"
#include "lockstep/fsdp/experts/row_exchange.h"
#include "lockstep/fsdp/gradients/ledger.h"
#include "lockstep/fsdp/gradients/reducer.h"
#include "lockstep/operators/routing.h"

namespace lockstep::internal {

// One rank's part in a model's spread experts. Each forward and each backward of a layer is a
// request, in which every rank of the stage computes for its own experts, whether or not it has
// brought tokens.
//
// A forward leaves a *record* of its graph, for as long as some requester keeps the *ticket*.
// Records are only a cache. If the ranks that bring gradients are not just those of one record,
// they send their tokens again, so nobody else's rows can get into the gradients.
class ExpertServer {
 public:
  // Collective over the world, inside a meeting.
  ExpertServer(ModelContext& context, const UnitPlan& plan, Pager& pager, Staging& staging,
               Reducer& reducer, Ledger& ledger);

  using Ticket = std::shared_ptr<const std::int64_t>;
  // What a requester brings.
  struct Order {
    OrderForm form;
    at::Tensor tokens;
    Routing routing;
    at::Tensor gradient{};  // Of the rows that forward returned.
  };

  // The layer's parameters, in the order of Kind::trains.
  const std::vector<int>& parameters_of(int unit) const { return layers_.at(unit).parameters; }

  // These two make the request. They return this rank's rows, or their gradient.
  std::pair<at::Tensor, Ticket> forward(int unit, const Order& order, Direction direction);
  at::Tensor backward(int unit, const Order& order);
  static int unit_of(const Request& request);
  void serve(const Request& request);
  // Call it when the shards have changed, or are about to.
  void drop_weights() { weights_.drop_all(); }
  std::int64_t gathered_bytes() const { return weights_.bytes(); }

  // In a pipeline, a stage's ranks go through the tasks together, and vote among themselves.
  struct PipelineWork {
    std::int32_t micro_batches = 0;
    std::int32_t has_backward = 0;
  };
  // A request. Returns the most that any team has, whose timetable all must then follow.
  PipelineWork begin_pipeline(const PipelineWork& mine);
  void end_task();
  void end_pipeline();

 private:
  struct Layer {
    ExpertFunction function;
    std::vector<std::string> names;
    std::vector<int> parameters;
  };
  struct Record {
    std::int32_t requesters;
    RowExchange exchange;
    std::vector<at::Tensor> leaves;  // The rows, and then each weight.
    at::Tensor result;
  };

  void request(Action action, int unit, const OrderForm::Kind& kind, Direction direction,
               absl::FunctionRef<void()> launch);
  PipelineWork agree_on_pipeline(const PipelineWork& mine);
  // Collective, as are the rest. `order` is null on a rank that only serves.
  OrderForm agree(int unit, const Order* order);
  at::Tensor run_forward(int unit, const Order* order);
  at::Tensor run_backward(int unit, const Order* order);
  Record compute(int unit, const Order* order, const OrderForm& form, bool records);
  void pass_on(int unit, const OrderForm& form);

  ModelContext& context_;
  Staging& staging_;
  Reducer& reducer_;
  Ledger& ledger_;
  ExpertWeights weights_;
  Transport& group_;
  std::unique_ptr<Channel> stage_;  // Null without a pipeline.
  bool is_in_pipeline_ = false;
  std::map<int, Layer> layers_;  // By unit.
  std::int64_t forwards_ = 0;
  std::map<std::int64_t, Record> records_;
  std::vector<std::weak_ptr<const std::int64_t>> tickets_;
};

}  // namespace lockstep::internal
