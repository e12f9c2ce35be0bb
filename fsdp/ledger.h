// What the summed gradients must be divided by. Each rank counts its own backwards, for each
// parameter since that parameter was cleared, and the counts are added up when it is time to step.
#pragma once

#include <optional>
#include <span>
#include <vector>

namespace lockstep::internal {

class Ledger {
 public:
  explicit Ledger(int parameters) : entries_(parameters) {}

  void note_weighted_backward(double weight);
  void note_plain_backward();
  void note_gradient(int parameter) { entries_[parameter].gradients = 1; }
  void clear(std::span<const int> parameters);

  // This rank's counts, to be summed over all ranks element by element.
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
  static std::vector<Share> settle(std::span<const double> totals,
                                   std::optional<double> fixed_divisor);

 private:
  // But for the weight, each is 0 or 1 on one rank, and so counts ranks once summed.
  struct Entry {
    double weight = 0;
    double weighted = 0;
    double plain = 0;
    double gradients = 0;
  };

  std::vector<Entry> entries_;
};

}  // namespace lockstep::internal
