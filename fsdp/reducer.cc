#include "lockstep/fsdp/reducer.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "lockstep/fsdp/group_view.h"
#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {
namespace {

// The work of one reduce, on the reduce stream.
struct Reduction {
  Transport& shards;
  Transport* replicas;  // Null if they are left for later.
  CustomCollective reduce_scatter;
  CustomCollective hook;
  double headroom;

  void run(const at::Tensor& whole) const {
    if (headroom != 1) kernels::cast(whole, whole, 1 / headroom);
    const GroupView group(shards, Stream::kReduce);
    if (reduce_scatter) {
      reduce_scatter(whole, group);
    } else {
      group.reduce_scatter(whole);
    }
    const at::Tensor mine = shards.part(whole, shards.rank());
    if (hook) hook(mine, group);
    if (replicas != nullptr) replicas->all_reduce(Stream::kReduce, mine, ReduceOp::kSum);
  }
};

// Autograd may give one tensor to several nodes, or pass on the user's own, and whoever else has it
// may change it before it is reduced.
bool is_shared(const at::Tensor& gradient) {
  if (!gradient.has_storage() || gradient.use_count() > 1) return true;
  if (!gradient.is_view()) return gradient.storage().use_count() > 1;
  return gradient._base().use_count() > 1 || gradient.storage().use_count() > 2;
}

// What fp16 gradients are divided by on their way, so that no sum of finite ones overflows. A power
// of two rounds nothing.
double headroom(const Flat& flat, int ranks) {
  return flat.reduce_dtype == at::kHalf ? std::bit_ceil(static_cast<unsigned>(ranks)) : 1;
}

}  // namespace

Reducer::Reducer(ModelContext& context)
    : context_(context),
      flats_(context.layout.flats.size()),
      is_staged_(context.layout.parameters.size()),
      factors_(context.layout.parameters.size()) {}

void Reducer::hold(int parameter, const at::Tensor& gradient) {
  flats_[context_.layout.parameters[parameter].flat].held.push_back(
      {parameter, is_shared(gradient) ? gradient.clone() : gradient});
}

void Reducer::hold_back(int flat) {
  stage(flat, at_least_float(context_.layout.flats[flat].reduce_dtype));
}

void Reducer::stage_to_send(int flat) {
  const at::ScalarType dtype = context_.layout.flats[flat].reduce_dtype;
  stage(flat, needs_sums(flats_[flat].held) ? at_least_float(dtype) : dtype);
}

void Reducer::stage(int flat, at::ScalarType dtype) {
  FlatState& state = flats_[flat];
  if (state.held.empty()) return;
  const bool is_new = !state.staged.defined();
  if (is_new) state.staged = acquire_staging(flat, dtype);
  const std::vector<HeldGradient> held = std::exchange(state.held, {});
  context_.streams.run(Stream::kCompute, "stage", {.writes = {state.staged}},
                       [&] { add_to_buffer(context_.layout, held, state.staged, is_new); });
  for (const HeldGradient& one : held) is_staged_[one.parameter] = true;
}

void Reducer::request_reduce(int flat, Reach reach) {
  if (!can_lend(flat)) stage_to_send(flat);
  if (context_.replica_group.size() == 1) reach = Reach::kEveryRank;
  const Action action = reach == Reach::kEveryRank ? Action::kReduce : Action::kReduceWithinReplica;
  const int unit = context_.layout.flats[flat].unit;
  context_.runtime.sequencer().request(context_.request(action, flat, unit, Direction::kBackward),
                                       [&] { reduce(flat, reach); });
}

void Reducer::reduce(int flat, Reach reach) {
  if (can_lend(flat)) {
    lend(flat, fragment(context_.layout, std::exchange(flats_[flat].held, {})));
    return;
  }
  stage_to_send(flat);
  if (!has_unreduced(flat)) {
    serve(flat, reach);
    return;
  }
  for (const int parameter : context_.layout.flats[flat].parameters) is_staged_[parameter] = false;
  launch(flat, in_reduce_dtype(flat, std::exchange(flats_[flat].staged, {})), reach);
}

at::Tensor Reducer::in_reduce_dtype(int flat, const at::Tensor& staged) {
  const at::ScalarType dtype = context_.layout.flats[flat].reduce_dtype;
  if (staged.scalar_type() == dtype) return staged;
  at::Tensor narrow = acquire_staging(flat, dtype);
  context_.streams.run(Stream::kCompute, "round", {.reads = {staged}, .writes = {narrow}},
                       [&] { kernels::cast(narrow, staged); });
  context_.pool.release(staged, Stream::kCompute, context_.streams.record(Stream::kCompute));
  return narrow;
}

void Reducer::serve(int flat, Reach reach) {
  if (takes_fragments(flat)) {
    lend(flat, {});
    return;
  }
  const at::Tensor zeros = acquire_staging(flat, context_.layout.flats[flat].reduce_dtype);
  zero(zeros);
  launch(flat, zeros, reach);
}

void Reducer::sum_replicas(int flat) {
  FlatState& state = flats_[flat];
  if (state.covers != Covers::kThisReplica) return;
  state.covers = Covers::kEveryRank;
  const auto all_reduce = [&replicas = context_.replica_group](const at::Tensor& values) {
    return [&replicas, values] { replicas.all_reduce(Stream::kReduce, values, ReduceOp::kSum); };
  };
  Streams& streams = context_.streams;
  if (state.sum.tier() == Tier::kDevice) {
    streams.follow(Stream::kReduce, Stream::kCompute, Edge::kGradientReady);
    streams.run(Stream::kReduce, "sum replicas", {.writes = {state.sum.use()}},
                all_reduce(state.sum.memory()));
    reduced_ = streams.record(Stream::kReduce);
    return;
  }
  // The transport takes only the device's memory.
  await();
  const at::Tensor values =
      context_.pool.acquire(state.sum.numel(), state.sum.dtype(), Stream::kCompute);
  streams.run(Stream::kCompute, "load sum", {.reads = {state.sum.use()}, .writes = {values}},
              [&] { context_.offloader->load(Stream::kCompute, values, state.sum); });
  run_into_sum("sum replicas", values, all_reduce(values), values, state.sum, 1, /*adds=*/false);
}

void Reducer::await() {
  context_.streams.wait(Stream::kCompute, reduced_, Edge::kReduced);
  retire_in_flight();
  recall_lent();
}

void Reducer::recall_lent() {
  if (lent_.empty()) return;
  context_.streams.wait(Stream::kCompute, lent_until_, Edge::kReduced);
  lent_.clear();
}

Slab Reducer::sum_of(int parameter) const {
  const FlatState& state = flats_[context_.layout.parameters[parameter].flat];
  TORCH_INTERNAL_ASSERT(state.covers != Covers::kNothing);
  return context_.layout.owned_part(parameter, state.sum);
}

void Reducer::scale(std::span<const int> parameters, const at::Tensor& factor) {
  // Parameters that shared a factor go on sharing one, so that they are updated together.
  at::Tensor earlier;
  at::Tensor product = factor;
  for (const int parameter : parameters) {
    at::Tensor& own = factors_[parameter];
    if (!own.is_same(earlier)) product = own.defined() ? own.mul(factor) : factor;
    earlier = std::exchange(own, product);
  }
}

void Reducer::clear(std::span<const int> parameters) {
  const Layout& layout = context_.layout;
  std::vector<std::size_t> cleared(flats_.size());
  for (const int parameter : parameters) {
    const int flat = layout.parameters[parameter].flat;
    if (is_staged_[parameter]) zero(layout.parameters[parameter].in(flats_[flat].staged));
    is_staged_[parameter] = false;
    factors_[parameter].reset();
    std::erase_if(flats_[flat].held,
                  [&](const HeldGradient& one) { return one.parameter == parameter; });
    ++cleared[flat];
  }
  for (int flat = 0; flat < layout.flat_count(); ++flat) {
    FlatState& state = flats_[flat];
    const std::vector<int>& members = layout.flats[flat].parameters;
    if (cleared[flat] == members.size()) state.covers = Covers::kNothing;
    if (state.staged.defined() &&
        std::ranges::none_of(members, [&](int i) { return is_staged_[i]; })) {
      context_.pool.release(std::exchange(state.staged, {}), Stream::kCompute,
                            context_.streams.record(Stream::kCompute));
    }
  }
  // Flats that are only partly cleared go on being added to.
  for (const int parameter : parameters) {
    if (flats_[layout.parameters[parameter].flat].covers == Covers::kNothing) continue;
    await();
    const Slab sum = sum_of(parameter);
    context_.streams.run(Stream::kCompute, "zero", {.writes = {sum.use()}}, [&] {
      context_.offloader->sweep(sum, Access::kWrite, [](const at::Tensor& part) { part.zero_(); });
    });
  }
}

std::int64_t Reducer::unreduced_bytes() const {
  std::int64_t bytes = 0;
  for (int index = 0; index < context_.layout.flat_count(); ++index) {
    const Flat& flat = context_.layout.flats[index];
    if (has_unreduced(index)) bytes += flat.bytes(at_least_float(flat.reduce_dtype));
  }
  return bytes;
}

std::int64_t Reducer::sum_bytes() const {
  std::int64_t bytes = 0;
  for (const FlatState& state : flats_) bytes += state.sum.bytes();
  return bytes;
}

bool Reducer::takes_fragments(int flat) const {
  const Flat& shape = context_.layout.flats[flat];
  return context_.shard_group.sums_fragments() && context_.replica_group.size() == 1 &&
         last_stream() == Stream::kReduce && shape.reduce_dtype == shape.master_dtype &&
         headroom(shape, context_.runtime.size()) == 1 && !context_.settings.reduce_scatter &&
         !context_.settings.reduce_hook;
}

bool Reducer::can_lend(int flat) const {
  return takes_fragments(flat) && !flats_[flat].staged.defined() &&
         can_fragment(context_.layout, flats_[flat].held);
}

void Reducer::lend(int index, FragmentedGradients gradients) {
  prepare_sum(index);
  FlatState& state = flats_[index];
  const bool adds = std::exchange(state.covers, Covers::kEveryRank) != Covers::kNothing;
  Streams& streams = context_.streams;
  streams.follow(Stream::kReduce, Stream::kCompute, Edge::kGradientReady);
  streams.run(Stream::kReduce, "reduce", {.reads = gradients.memory, .writes = {state.sum.use()}},
              [&group = context_.shard_group, gradients, sum = state.sum.memory(), adds] {
                group.sum_fragments(Stream::kReduce, gradients.fragments, sum, adds);
              });
  retire_in_flight();
  reduced_ = streams.record(Stream::kReduce);
  // Waiting for the one before keeps backward from piling up gradients.
  recall_lent();
  lent_ = std::move(gradients.memory);
  lent_until_ = reduced_;
}

void Reducer::prepare_sum(int index) {
  const Flat& flat = context_.layout.flats[index];
  apply_factors(flat);
  Slab& sum = flats_[index].sum;
  if (!sum.defined()) {
    sum = context_.offloader->allocate(flat.tier, flat.owned.size(), flat.master_dtype);
  }
  ++context_.counters.reduces;
  context_.counters.reduce_traffic_bytes += flat.bytes(flat.reduce_dtype);
}

at::Tensor Reducer::acquire_staging(int flat, at::ScalarType dtype) {
  return context_.pool.acquire(context_.layout.flats[flat].numel, dtype, Stream::kCompute);
}

void Reducer::launch(int index, const at::Tensor& whole, Reach reach) {
  const Flat& flat = context_.layout.flats[index];
  FlatState& state = flats_[index];
  prepare_sum(index);
  const Covers before = state.covers;
  // Once a sum covers only this replica, it is completed as a whole.
  const bool sums_replicas = reach == Reach::kEveryRank && before != Covers::kThisReplica;
  state.covers = sums_replicas ? Covers::kEveryRank : Covers::kThisReplica;
  // The replicas' sums will be added up, so only one may keep what all have contributed so far.
  const bool forgets =
      before == Covers::kEveryRank && !sums_replicas && context_.replica_group.rank() > 0;
  const Reduction reduction{.shards = context_.shard_group,
                            .replicas = sums_replicas ? &context_.replica_group : nullptr,
                            .reduce_scatter = context_.settings.reduce_scatter,
                            .hook = context_.settings.reduce_hook,
                            .headroom = headroom(flat, context_.runtime.size())};
  run_into_sum(
      "reduce", whole, [reduction, whole] { reduction.run(whole); },
      context_.shard_group.part(whole, context_.shard_group.rank()), state.sum, reduction.headroom,
      /*adds=*/before != Covers::kNothing && !forgets);
  if (reach == Reach::kEveryRank) sum_replicas(index);
}

void Reducer::run_into_sum(const char* label, const at::Tensor& buffer, Streams::Task reduce,
                           const at::Tensor& result, const Slab& sum, double scale, bool adds) {
  Streams& streams = context_.streams;
  const Stream last = last_stream();
  const auto store = [=, offloader = context_.offloader] {
    offloader->store(last, sum, result, scale, adds);
  };
  streams.follow(Stream::kReduce, Stream::kCompute, Edge::kGradientReady);
  if (last == Stream::kReduce) {
    streams.run(last, label, {.writes = {buffer, sum.use()}}, [reduce = std::move(reduce), store] {
      reduce();
      store();
    });
  } else {
    streams.run(Stream::kReduce, label, {.writes = {buffer}}, std::move(reduce));
    streams.follow(last, Stream::kReduce, Edge::kStoreReady);
    streams.run(last, "store", {.reads = {result}, .writes = {sum.use()}}, store);
  }
  retire_in_flight();
  in_flight_ = buffer;
  reduced_ = streams.record(last);
}

Stream Reducer::last_stream() const {
  return context_.settings.tiers.shards == Tier::kDevice ? Stream::kReduce : Stream::kStore;
}

void Reducer::apply_factors(const Flat& flat) {
  Offloader& offloader = *context_.offloader;
  for (const int parameter : flat.parameters) {
    if (!factors_[parameter].defined()) continue;
    const Slab sum = sum_of(parameter);
    context_.streams.run(Stream::kCompute, "scale", {.writes = {sum.use()}}, [&] {
      const at::Tensor factor = std::exchange(factors_[parameter], {}).to(offloader.home());
      offloader.sweep(sum, Access::kUpdate, [&](const at::Tensor& part) { part.mul_(factor); });
    });
  }
}

void Reducer::retire_in_flight() {
  if (!in_flight_.defined()) return;
  context_.pool.release(std::exchange(in_flight_, {}), last_stream(), reduced_);
}

void Reducer::zero(const at::Tensor& tensor) {
  context_.streams.run(Stream::kCompute, "zero", {.writes = {tensor}}, [&] { tensor.zero_(); });
}

}  // namespace lockstep::internal
