#include "lockstep/fsdp/experts/row_exchange.h"

#include <ATen/core/functional.h>

#include <numeric>

#include "lockstep/kernels/layer_kernels.h"
#include "lockstep/offload/memory.h"
#include "lockstep/operators/routing.h"

namespace lockstep::internal {
namespace {

std::vector<at::Tensor> bytes_by_rank(const at::Tensor& rows, at::IntArrayRef counts) {
  const at::Tensor bytes = as_bytes(rows);
  return bytes.split_with_sizes(c10::fmap(
      counts, [&](std::int64_t count) { return count * rows.size(1) * rows.element_size(); }));
}

}  // namespace

RowExchange::RowExchange(ModelContext& context, Transport& group, const at::Tensor& counts)
    : context_(&context), group_(&group), sent_(group.size()), received_(group.size()) {
  const int ranks = group.size();
  const std::int64_t experts = counts.numel() - 1;
  const at::Tensor table = counts.repeat({ranks});
  Runtime& runtime = context.runtime;
  runtime.finish(runtime.start(
      "counts", table, [&group, table](Stream stream) { group.all_gather(stream, table); },
      Stream::kTeam));
  ++context.counters.expert_collectives;
  const std::vector<std::int64_t> all = read_counts(table.view({ranks, -1}));

  const auto first_of = [&](int rank) {
    return Cut::of(0, 1, experts, ranks).begin(experts, rank, ranks);
  };
  const auto rows_between = [&](int from, int to) {
    const auto own = all.begin() + (from * experts);
    return std::reduce(own + first_of(to), own + first_of(to + 1));
  };
  for (int rank = 0; rank < ranks; ++rank) {
    sent_[rank] = rows_between(group.rank(), rank);
    received_[rank] = rows_between(rank, group.rank());
  }
  std::vector<std::int64_t> next(ranks);
  std::exclusive_scan(received_.begin(), received_.end(), next.begin(), std::int64_t{0});
  const std::int64_t rows = next.back() + received_.back();
  std::vector<std::int64_t> places(2 * rows);
  std::int64_t sorted = 0;
  for (std::int64_t expert = first_of(group.rank()); expert < first_of(group.rank() + 1);
       ++expert) {
    const std::int64_t begin = sorted;
    for (int rank = 0; rank < ranks; ++rank) {
      for (std::int64_t i = 0; i < all[(rank * experts) + expert]; ++i) {
        places[sorted] = next[rank];
        places[rows + next[rank]++] = sorted++;
      }
    }
    local_counts_.push_back(sorted - begin);
  }
  const at::Tensor both = index_tensor(places, runtime.device()).view({2, rows, 1});
  sorting_ = both[0];
  unsorting_ = both[1];
}

at::Tensor RowExchange::to_experts(const at::Tensor& rows) const {
  return kernels::pick_rows(exchange(rows.contiguous(), sent_, received_), sorting_);
}

at::Tensor RowExchange::from_experts(const at::Tensor& rows) const {
  return exchange(kernels::pick_rows(rows.contiguous(), unsorting_), received_, sent_);
}

at::Tensor RowExchange::exchange(const at::Tensor& rows, at::IntArrayRef sent,
                                 at::IntArrayRef received) const {
  at::Tensor arrived =
      rows.new_empty({std::reduce(received.begin(), received.end()), rows.size(1)});
  const auto task = [&group = *group_, incoming = bytes_by_rank(arrived, received),
                     outgoing = bytes_by_rank(rows, sent)](Stream stream) {
    group.all_to_all(stream, incoming, outgoing);
  };
  context_->runtime.finish(
      context_->runtime.start("experts", {rows, arrived}, task, Stream::kTeam));
  ++context_->counters.expert_collectives;
  context_->counters.expert_traffic_bytes +=
      (rows.size(0) + arrived.size(0) - (2 * sent[group_->rank()])) * rows.size(1) *
      rows.element_size();
  return arrived;
}

}  // namespace lockstep::internal
