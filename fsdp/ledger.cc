#include "lockstep/fsdp/ledger.h"

#include "lockstep/collectives/error.h"

namespace lockstep::internal {

void Ledger::note_weighted_backward(double weight) {
  for (Entry& entry : entries_) {
    entry.weight += weight;
    entry.weighted = 1;
  }
}

void Ledger::note_plain_backward() {
  for (Entry& entry : entries_) entry.plain = 1;
}

void Ledger::clear(std::span<const int> parameters) {
  for (const int parameter : parameters) entries_[parameter] = {};
}

std::vector<double> Ledger::counts() const {
  std::vector<double> counts;
  for (const Entry& entry : entries_) {
    counts.insert(counts.end(), {entry.weight, entry.weighted, entry.plain, entry.gradients});
  }
  return counts;
}

std::vector<Ledger::Share> Ledger::settle(std::span<const double> totals,
                                          std::optional<double> fixed_divisor) {
  std::vector<Share> shares;
  for (; !totals.empty(); totals = totals.subspan(sizeof(Entry) / sizeof(double))) {
    const Entry total{totals[0], totals[1], totals[2], totals[3]};
    Share& share = shares.emplace_back();
    share.weightless = total.weighted > 0 && total.weight == 0 && total.plain == 0;
    share.reached = total.gradients > 0;
    if (!share.reached || share.weightless) continue;
    if (total.weighted > 0 && total.plain > 0) {
      throw Error(
          "one step's gradients come from both ShardedModel::backward(loss, weight) and a plain "
          "backward(), so there is nothing right to divide them by. Use one kind for a step");
    }
    share.scale = 1 / (total.weighted > 0 ? total.weight : fixed_divisor.value_or(total.plain));
  }
  return shares;
}

}  // namespace lockstep::internal
