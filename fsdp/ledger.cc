#include "lockstep/fsdp/ledger.h"

#include <algorithm>

#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

// A parameter's counts are these, and for each model as a source, its weight and whether that
// counts. A flag counts ranks once summed.
enum Count : std::uint8_t { kReached, kPlainHere, kPlainAnywhere, kFixedCounts };

double flag(bool value) { return value ? 1 : 0; }

Ledger::Share share_of(std::span<const double> totals, std::optional<double> fixed_divisor) {
  double weight = 0;
  bool weighted = false;
  for (std::size_t i = kFixedCounts; i < totals.size(); i += 2) {
    if (totals[i + 1] == 0) continue;
    weight += totals[i];
    weighted = true;
  }
  const bool plain = totals[kPlainHere] > 0;
  Ledger::Share share{.scale = std::nullopt,
                      .weightless = weighted && weight == 0 && !plain,
                      .reached = totals[kReached] > 0};
  if (!share.reached || share.weightless) return share;
  if (weighted && plain) {
    throw Error(
        "one step's gradients come from both ShardedModel::backward(loss, weight) and a plain "
        "backward(), so there is nothing right to divide them by. Use one kind for a step");
  }
  share.scale = 1 / (weighted ? weight : fixed_divisor.value_or(totals[kPlainAnywhere]));
  return share;
}

}  // namespace

void Ledger::note_weighted_backward(double weight) {
  const All all = all_();
  const ModelId self = id_among(all);
  for (const auto& [id, ledger] : all) {
    for (Entry& entry : ledger->entries_of(self)) entry.weight += weight;
  }
  note_reached_by(self);
}

void Ledger::note_plain_backward() {
  const All all = all_();
  const ModelId self = id_among(all);
  for (const auto& [id, ledger] : all) {
    for (Entry& entry : ledger->entries_of(self)) entry.plain = true;
  }
}

void Ledger::note_reached_by(ModelId source) {
  for (Entry& entry : entries_of(source)) entry.weight_counts = true;
}

std::vector<double> Ledger::gradient_flags() const {
  std::vector<double> flags;
  for (const auto& [id, ledger] : all_())
    flags.push_back(flag(std::ranges::count(ledger->reached_, true) > 0));
  return flags.size() > 1 ? flags : std::vector<double>();
}

void Ledger::withdraw_from_unreached(std::span<const double> flags) const {
  const All all = all_();
  const ModelId self = id_among(all);
  auto reached = flags.begin();
  for (const auto& [id, ledger] : all) {
    if (*reached++ == 0 && id != self) ledger->entries_.erase(self);
  }
}

void Ledger::clear(std::span<const int> parameters) {
  for (const int parameter : parameters) {
    reached_[parameter] = false;
    for (auto& [source, entries] : entries_) entries[parameter] = {};
  }
}

std::vector<double> Ledger::counts() const {
  const All all = all_();
  std::vector<double> counts;
  for (std::size_t i = 0; i < reached_.size(); ++i) add_counts(i, all, counts);
  return counts;
}

std::vector<Ledger::Share> Ledger::settle(std::span<const double> totals,
                                          std::optional<double> fixed_divisor) const {
  std::vector<Share> shares;
  for (const std::size_t each = kFixedCounts + (2 * all_().size()); !totals.empty();
       totals = totals.subspan(each)) {
    shares.push_back(share_of(totals.first(each), fixed_divisor));
  }
  return shares;
}

Ledger::ModelId Ledger::id_among(const All& all) const {
  return std::ranges::find(all, this, &All::value_type::second)->first;
}

std::vector<Ledger::Entry>& Ledger::entries_of(ModelId source) {
  return entries_.try_emplace(source, reached_.size()).first->second;
}

void Ledger::add_counts(std::size_t parameter, const All& all, std::vector<double>& counts) const {
  const ModelId self = id_among(all);
  counts.resize(counts.size() + kFixedCounts + (2 * all.size()));
  const std::span<double> own = std::span(counts).last(kFixedCounts + (2 * all.size()));
  own[kReached] = flag(reached_[parameter]);
  for (const auto& [source, entries] : entries_) {
    const Entry& entry = entries[parameter];
    if (entry.plain) own[kPlainAnywhere] = 1;
    if (entry.plain && source == self) own[kPlainHere] = 1;
    // What a model that has been destroyed since left here is this one's own.
    if (!all.contains(source) && !entry.weight_counts) continue;
    const auto place = std::distance(all.begin(), all.find(all.contains(source) ? source : self));
    own[kFixedCounts + (2 * place)] += entry.weight;
    own[kFixedCounts + (2 * place) + 1] += flag(entry.weight_counts);
  }
}

}  // namespace lockstep::internal
