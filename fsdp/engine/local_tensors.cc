#include "lockstep/fsdp/engine/local_tensors.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <compare>
#include <set>
#include <string>
#include <string_view>

#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/libtorch/checksum.h"
#include "lockstep/fsdp/transfer/redistribute.h"

namespace lockstep::internal {
namespace {

// A rank's claim to stand for all. The greatest wins.
struct Claim {
  std::int64_t changed_by_step;  // 0 if it has not changed the tensor.
  std::int32_t was_chosen;
  std::int32_t is_preferred;
  std::int32_t minus_rank;
  std::uint32_t checksum;
  std::int64_t is_contested = 0;  // Ranks have different values.

  auto operator<=>(const Claim&) const = default;
};

std::string merge_claims(std::string_view a, std::string_view b) {
  auto claims = decode<std::vector<Claim>>(a);
  const auto others = decode<std::vector<Claim>>(b);
  for (std::size_t i = 0; i < claims.size(); ++i) {
    const Claim& other = others.at(i);
    const bool is_contested =
        claims[i].checksum != other.checksum || claims[i].is_contested + other.is_contested > 0;
    claims[i] = std::max(claims[i], other);
    claims[i].is_contested = is_contested ? 1 : 0;
  }
  return encode(claims);
}

void overwrite(const at::Tensor& buffer, const at::Tensor& values) {
  const bool fits = buffer.sizes() == values.sizes() && buffer.dtype() == values.dtype() &&
                    buffer.device() == values.device() && buffer.is_non_overlapping_and_dense();
  // In place where possible, as the module may hold views of the buffer.
  if (fits) {
    buffer.copy_(values);
  } else {
    buffer.set_data(values);
  }
}

}  // namespace

LocalTensors::LocalTensors(Runtime& runtime, const UnitPlan& plan) : runtime_(runtime) {
  std::set<const c10::TensorImpl*> seen;
  for (const at::Tensor& sharded : plan.parameters) seen.insert(sharded.unsafeGetTensorImpl());
  std::set<const c10::TensorImpl*> ignored;
  for (const NamedTensor& each : plan.ignored) ignored.insert(each.tensor.unsafeGetTensorImpl());
  for (const NamedTensor& named : plan.names) {
    const c10::TensorImpl* tensor = named.tensor.unsafeGetTensorImpl();
    if (seen.insert(tensor).second) entries_.push_back({named, !ignored.contains(tensor)});
  }
}

std::vector<NamedTensor> LocalTensors::list() const {
  std::vector<NamedTensor> tensors;
  for (const Entry& entry : entries_) tensors.push_back(entry.named.now());
  return tensors;
}

void LocalTensors::note_loaded(const at::Tensor& tensor, bool stands_for_all) {
  const auto entry = std::ranges::find_if(entries_, [&](const Entry& each) {
    return (each.named.look_up ? each.named.look_up() : each.named.tensor).is_same(tensor);
  });
  if (entry == entries_.end()) return;
  entry->checksum = checksum_of(tensor);
  entry->was_chosen = stands_for_all;
}

std::vector<LocalTensors::Choice> LocalTensors::choose(int preferred) const {
  if (entries_.empty()) return {};
  std::vector<Choice> choices;
  std::vector<Claim> mine;
  for (const Entry& entry : entries_) {
    choices.push_back({entry.named.now()});
    const std::uint32_t checksum = checksum_of(choices.back().chosen.tensor);
    choices.back().is_changed = checksum != entry.checksum;
    mine.push_back({checksum == entry.checksum ? 0 : last_trained_ + 1, entry.was_chosen ? 1 : 0,
                    runtime_.rank() == preferred ? 1 : 0, -runtime_.rank(), checksum});
  }
  const auto best =
      decode<std::vector<Claim>>(runtime_.channel().fold(encode(mine), merge_claims, "buffers"));
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (best[i].is_contested == 0) continue;
    at::Tensor& tensor = choices[i].chosen.tensor;
    if (mine[i].checksum != best[i].checksum) choices[i].own = tensor;
    tensor = version_of(-best[i].minus_rank, tensor);
  }
  return choices;
}

void LocalTensors::start() {
  for (Entry& entry : entries_) {
    if (entry.is_buffer) overwrite(entry.named.tensor, version_of(0, entry.named.tensor));
    entry.checksum = checksum_of(entry.named.tensor);
  }
}

void LocalTensors::unify_buffers(int preferred) {
  const std::vector<Choice> choices = choose(preferred);
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (!entries_[i].is_buffer) continue;
    const auto& [chosen, own, is_changed] = choices[i];
    if (own.defined()) overwrite(own, chosen.tensor);
    entries_[i].checksum = checksum_of(chosen.tensor);
    entries_[i].was_chosen = true;
  }
}

// A buffer may have taken on another size, as a cache does.
at::Tensor LocalTensors::version_of(int root, const at::Tensor& mine) const {
  const bool is_root = runtime_.rank() == root;
  std::vector<std::int64_t> shape = mine.sizes().vec();
  at::ScalarType dtype = mine.scalar_type();
  const std::string theirs = runtime_.channel().any(is_root ? encode(shape, dtype) : "", "buffers");
  WireReader(theirs).read(shape, dtype);
  at::Tensor values = at::empty(shape, at::dtype(dtype).device(runtime_.device()));
  if (is_root) values.copy_(mine);
  broadcast(runtime_, runtime_.transport(), values, root);
  return values;
}

}  // namespace lockstep::internal
