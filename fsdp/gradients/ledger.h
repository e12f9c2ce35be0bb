// What the summed gradients must be divided by. Each rank counts its own backwards, for each
// parameter since that parameter was cleared, and the counts are added up when it is time to step.
//
// A loss may reach one model on some ranks and a second model too on others. The second's gradient
// is still a mean over all, so each backward is entered in every model's ledger, under its
// *source*: the model that was given its weight, or that a plain backward reached.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace lockstep::internal {

class Ledger {
 public:
  using ModelId = std::uint32_t;
  using All = std::map<ModelId, Ledger*>;

  // `all` lists the world's ledgers, this one included, and the same ones on every rank.
  Ledger(int parameters, std::function<All()> all) : reached_(parameters), all_(std::move(all)) {}

  // These two bracket ShardedModel::backward, whose loss may reach other models too.
  void begin_weighted_backward(double weight);
  // One that has thrown gives its weight back, since it will be tried again or left out.
  void end_weighted_backward(double weight, bool has_completed);
  // A backward has begun, which may reach no model at all. Its rank counts all the same.
  void note_any_backward();
  // For a rank that has joined: those backwards were not for a step of this model.
  void forget_unattributed();
  // A backward of either kind has reached this model.
  void note_backward();
  void note_gradient(int parameter) { reached_[parameter] = true; }
  void clear(std::span<const int> parameters);

  // For each model, whether it has a gradient. Empty if there is no other model.
  std::vector<double> gradient_flags() const;
  // This model's backwards have been used or dropped. Given those flags, summed over all ranks,
  // takes them out of the ledgers of models that they did not reach.
  void withdraw_from_unreached(std::span<const double> flags) const;

  // This rank's counts, to be summed over all teams element by element. Each kind comes for all
  // parameters in a row, as they are usually equal.
  std::vector<double> counts() const;

  struct Share {
    // Turns the sum into the gradient. None if the parameter has no gradient.
    std::optional<double> scale;
    // The backwards were weighted, and their weights add up to zero.
    bool weightless = false;
    bool reached = false;  // By a backward of any rank.
  };
  // A Share per parameter, from the summed counts. Plain backwards are divided by `fixed_divisor`,
  // or else by the number of ranks that made one. Throws if both kinds went into one gradient.
  std::vector<Share> shares(std::span<const double> totals,
                            std::optional<double> fixed_divisor) const;

 private:
  // What one source's backwards on this rank mean for one of this model's parameters.
  struct Entry {
    double weight = 0;  // Their total.
    // Their loss has reached this model. If that holds on no rank, the weight is left out.
    bool weight_counts = false;
    bool plain = false;  // One of them had no weight.
  };

  void note_reached_by(ModelId source);
  ModelId id_among(const All& all) const;
  std::vector<Entry>& entries_of(ModelId source);
  std::vector<double> counts_of(std::size_t parameter, const All& all) const;

  std::vector<bool> reached_;                      // By parameter.
  std::map<ModelId, std::vector<Entry>> entries_;  // By source, and by parameter.
  std::function<All()> all_;
  std::optional<ModelId> weighted_source_;  // Of the backward in progress.
};

}  // namespace lockstep::internal
