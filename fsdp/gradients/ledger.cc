#include "lockstep/fsdp/gradients/ledger.h"

#include <algorithm>

#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

// A parameter's counts are these, and for each model as a source, its weight and whether that
// counts. A flag counts teams once summed.
enum Count : std::uint8_t { kReached, kPlainHere, kPlainAnywhere, kFixedCounts };

// The source of plain backwards, before it is known what they reach.
constexpr Ledger::ModelId kNoModel = 0;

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

void Ledger::begin_weighted_backward(double weight) {
  const All all = all_();
  const ModelId self = id_among(all);
  for (const auto& [id, ledger] : all) {
    for (Entry& entry : ledger->entries_of(self)) entry.weight += weight;
    ledger->weighted_source_ = self;
  }
}

void Ledger::end_weighted_backward(double weight, bool has_completed) {
  const All all = all_();
  const ModelId self = id_among(all);
  if (has_completed) note_reached_by(self);
  for (const auto& [id, ledger] : all) {
    ledger->weighted_source_.reset();
    if (has_completed) continue;
    for (Entry& entry : ledger->entries_of(self))
      entry.weight = std::max(0.0, entry.weight - weight);
  }
}

void Ledger::note_any_backward() {
  if (weighted_source_) return;
  for (Entry& entry : entries_of(kNoModel)) entry.plain = true;
}

void Ledger::forget_unattributed() { entries_.erase(kNoModel); }

void Ledger::note_backward() {
  if (weighted_source_) {
    note_reached_by(*weighted_source_);
    return;
  }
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
    if (*reached++ != 0 || id == self) continue;
    ledger->entries_.erase(self);
    ledger->entries_.erase(kNoModel);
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
  const std::size_t parameters = reached_.size();
  std::vector<double> counts(parameters * (kFixedCounts + (2 * all.size())));
  for (std::size_t i = 0; i < parameters; ++i) {
    const std::vector<double> own = counts_of(i, all);
    for (std::size_t kind = 0; kind < own.size(); ++kind)
      counts[(kind * parameters) + i] = own[kind];
  }
  return counts;
}

std::vector<Ledger::Share> Ledger::shares(std::span<const double> totals,
                                          std::optional<double> fixed_divisor) const {
  const std::size_t parameters = reached_.size();
  std::vector<Share> shares;
  std::vector<double> own(totals.size() / parameters);
  for (std::size_t i = 0; i < parameters; ++i) {
    for (std::size_t kind = 0; kind < own.size(); ++kind)
      own[kind] = totals[(kind * parameters) + i];
    shares.push_back(share_of(own, fixed_divisor));
  }
  return shares;
}

Ledger::ModelId Ledger::id_among(const All& all) const {
  return std::ranges::find(all, this, &All::value_type::second)->first;
}

std::vector<Ledger::Entry>& Ledger::entries_of(ModelId source) {
  return entries_.try_emplace(source, reached_.size()).first->second;
}

std::vector<double> Ledger::counts_of(std::size_t parameter, const All& all) const {
  const ModelId self = id_among(all);
  std::vector<double> own(kFixedCounts + (2 * all.size()));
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
  return own;
}

}  // namespace lockstep::internal
