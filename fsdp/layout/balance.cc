#include "lockstep/fsdp/layout/balance.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace lockstep::internal {
namespace {

constexpr double kImpossible = std::numeric_limits<double>::infinity();

struct Division {
  double cost = kImpossible;
  std::vector<int> sizes{};
};

// `before` has the sum of the costs ahead of each place.
template <typename Combine>
Division cheapest(const std::vector<double>& before, int runs, const Combine& combine) {
  std::vector<Division> best(before.size());  // Of the costs ahead of each place.
  best[0].cost = 0;
  for (int run = 0; run < runs; ++run) {
    std::vector<Division> longer(before.size());
    for (int end = 1; end < std::ssize(before); ++end) {
      for (int begin = 0; begin < end; ++begin) {
        const double cost = combine(best[begin].cost, before[end] - before[begin]);
        if (cost >= longer[end].cost) continue;
        longer[end] = {cost, best[begin].sizes};
        longer[end].sizes.push_back(end - begin);
      }
    }
    best = std::move(longer);
  }
  return best.back();
}

}  // namespace

std::vector<int> balance(std::span<const double> costs, int runs) {
  std::vector<double> before(costs.size() + 1);
  std::partial_sum(costs.begin(), costs.end(), before.begin() + 1);
  const double dearest =
      cheapest(before, runs, [](double rest, double run) { return std::max(rest, run); }).cost;
  return cheapest(before, runs,
                  [&](double rest, double run) {
                    return run > dearest ? kImpossible : rest + (run * run);
                  })
      .sizes;
}

}  // namespace lockstep::internal
