#include "lockstep/fsdp/gradients/reducer.h"

#include <utility>

#include <ATen/ops/empty_like.h>
#include <ATen/ops/sum.h>
#include <vector>
#include "lockstep/fsdp/layout/group_view.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {
namespace {

// A sum in fp16 overflows, and scaling its terms down first would lose the smallest. So they only
// travel in fp16.
bool sums_in_float(const ModelContext& context, const Flat& flat) {
  return flat.reduce_dtype == at::kHalf && context.shard_groups[flat.unit]->size() > 1 &&
         !context.settings.reduce_scatter;
}

// The work of one reduce, on the reduce stream.
struct Reduction {
  Transport& shards;
  Transport* replicas;  // Null if they are left for later.
  CustomCollective reduce_scatter;
  CustomCollective hook;
  bool in_float;

  // Where this rank's part of the sum ends up.
  at::Tensor result(const at::Tensor& whole) const {
    if (!in_float) return shards.part(whole, shards.rank());
    return whole.narrow(0, 0, 2 * whole.numel() / shards.size()).view(at::kFloat);
  }

  void run(const at::Tensor& whole) const {
    const GroupView group(shards, Stream::kReduce);
    if (reduce_scatter) {
      reduce_scatter(whole, group);
    } else if (in_float) {
      exchange_and_sum(whole);
    } else {
      group.reduce_scatter(whole);
    }
    const at::Tensor mine = result(whole);
    if (hook) hook(mine, group);
    if (replicas != nullptr) replicas->all_reduce(Stream::kReduce, mine, ReduceOp::kSum);
  }

  void exchange_and_sum(const at::Tensor& whole) const {
    const at::Tensor terms =
        at::empty_like(whole);  // It belongs to this stream, which alone uses it.
    std::vector<at::Tensor> incoming;
    std::vector<at::Tensor> outgoing;
    for (int rank = 0; rank < shards.size(); ++rank) {
      incoming.push_back(as_bytes(shards.part(terms, rank)));
      outgoing.push_back(as_bytes(shards.part(whole, rank)));
    }
    shards.all_to_all(Stream::kReduce, incoming, outgoing);
    at::Tensor sum = result(whole);
    at::sum_out(sum, terms.view({shards.size(), -1}), 0, /*keepdim=*/false, at::kFloat);
  }
};

}  // namespace

void Reducer::request_reduce(int flat, Reach reach) {
  if (!can_lend(flat)) staging_.stage_to_send(flat);
  if (context_.replica_group.size() == 1) reach = Reach::kEveryRank;
  const Action action = reach == Reach::kEveryRank ? Action::kReduce : Action::kReduceWithinReplica;
  const int unit = context_.layout.flats[flat].unit;
  context_.runtime.sequencer().request(context_.request(action, flat, unit, Direction::kBackward),
                                       [&] { reduce(flat, reach); });
}

void Reducer::reduce(int flat, Reach reach) {
  if (!context_.layout.units[context_.layout.flats[flat].unit].is_here) {
    sums_.open(flat, Covers::kEveryRank);
  } else if (can_lend(flat)) {
    lend(flat, staging_.take_fragments(flat));
  } else if (staging_.has_unreduced(flat)) {
    launch(flat, staging_.take_buffer(flat), reach);
  } else {
    serve(flat, reach);
  }
}

void Reducer::serve(int flat, Reach reach) {
  if (takes_fragments(flat)) {
    lend(flat, {});
  } else {
    launch(flat, staging_.zeros(flat), reach);
  }
}

void Reducer::sum_replicas(int flat) {
  if (sums_.covers(flat) != Covers::kThisReplica) return;
  const Slab& sum = sums_.open_to_replicas(flat);
  context_.count_replica_traffic(sum.bytes());
  const auto all_reduce = [&replicas = context_.replica_group](const at::Tensor& values) {
    return [&replicas, values] { replicas.all_reduce(Stream::kReduce, values, ReduceOp::kSum); };
  };
  Streams& streams = context_.streams;
  if (sum.tier() == Tier::kDevice) {
    streams.follow(Stream::kReduce, Stream::kCompute, Edge::kGradientReady);
    streams.run(Stream::kReduce, "sum replicas", {.writes = {sum.use()}}, all_reduce(sum.memory()));
    reduced_ = streams.record(Stream::kReduce);
    return;
  }
  // The transport takes only the device's memory.
  await();
  const at::Tensor values = context_.pool.acquire(sum.numel(), sum.dtype(), Stream::kCompute);
  streams.run(Stream::kCompute, "load sum", {.reads = {sum.use()}, .writes = {values}},
              [&] { context_.offloader->load(Stream::kCompute, values, sum); });
  run_into_sum("sum replicas", values, all_reduce(values), values, sum, /*adds=*/false);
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

bool Reducer::takes_fragments(int flat) const {
  const Flat& shape = context_.layout.flats[flat];
  return context_.shard_group(flat).sums_fragments() &&
         context_.same_shards[shape.unit]->size() == 1 && last_stream() == Stream::kReduce &&
         shape.reduce_dtype == shape.master_dtype && shape.reduce_dtype != at::kHalf &&
         !context_.settings.reduce_scatter && !context_.settings.reduce_hook;
}

void Reducer::lend(int index, FragmentedGradients gradients) {
  const bool adds = sums_.covers(index) != Covers::kNothing;
  const Slab& sum = sums_.open(index, Covers::kEveryRank);
  count(index);
  Streams& streams = context_.streams;
  streams.follow(Stream::kReduce, Stream::kCompute, Edge::kGradientReady);
  streams.run(Stream::kReduce, "reduce", {.reads = gradients.memory, .writes = {sum.use()}},
              [&group = context_.shard_group(index), gradients, into = sum.memory(), adds] {
                group.sum_fragments(Stream::kReduce, gradients.fragments, into, adds);
              });
  retire_in_flight();
  reduced_ = streams.record(Stream::kReduce);
  // Waiting for the one before keeps backward from piling up gradients.
  recall_lent();
  lent_ = std::move(gradients.memory);
  lent_until_ = reduced_;
}

void Reducer::count(int index) {
  const Flat& flat = context_.layout.flats[index];
  const bool stays_here =
      context_.shard_group(index).size() * context_.same_shards[flat.unit]->size() == 1;
  if (stays_here && context_.layout.units[flat.unit].is_spread) return;
  ++context_.counters.reduces;
  context_.counters.reduce_traffic_bytes += flat.bytes(flat.reduce_dtype);
}

void Reducer::launch(int index, const at::Tensor& whole, Reach reach) {
  const Flat& flat = context_.layout.flats[index];
  const Covers before = sums_.covers(index);
  if (context_.is_summed_apart(index)) reach = Reach::kThisReplica;
  // If the sum already has gradients that other replicas lack, these join them, and the all-reduce
  // of the whole sum comes afterwards.
  const bool sums_replicas = reach == Reach::kEveryRank && before != Covers::kThisReplica;
  const Slab& sum = sums_.open(index, sums_replicas ? Covers::kEveryRank : Covers::kThisReplica);
  count(index);
  if (sums_replicas)
    context_.count_replica_traffic(
        flat.owned.size() * static_cast<std::int64_t>(c10::elementSize(
                                sums_in_float(context_, flat) ? at::kFloat : flat.reduce_dtype)));
  // That later all-reduce would count what every replica has already once per replica. So the first
  // replica keeps it, and the others start again from these gradients.
  const bool forgets =
      before == Covers::kEveryRank && !sums_replicas && context_.replica_group.rank() > 0;
  const Reduction reduction{.shards = context_.shard_group(index),
                            .replicas = sums_replicas ? context_.same_shards[flat.unit] : nullptr,
                            .reduce_scatter = context_.settings.reduce_scatter,
                            .hook = context_.settings.reduce_hook,
                            .in_float = sums_in_float(context_, flat)};
  run_into_sum(
      "reduce", whole, [reduction, whole] { reduction.run(whole); }, reduction.result(whole), sum,
      /*adds=*/before != Covers::kNothing && !forgets);
  if (reach == Reach::kEveryRank) sum_replicas(index);
}

void Reducer::run_into_sum(const char* label, const at::Tensor& buffer, Streams::Task reduce,
                           const at::Tensor& result, const Slab& sum, bool adds) {
  Streams& streams = context_.streams;
  const Stream last = last_stream();
  const auto store = [=, offloader = context_.offloader] {
    offloader->store(last, sum, result, /*scale=*/1, adds);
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

void Reducer::retire_in_flight() {
  if (!in_flight_.defined()) return;
  context_.pool.release(std::exchange(in_flight_, {}), last_stream(), reduced_);
}

}  // namespace lockstep::internal
