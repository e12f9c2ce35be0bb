// A Joinable of your own: a running mean of the inputs that stays the same on every rank, including
// those that have run out of data.
//
//   lockstep run --nproc=3 -- bazel-bin/examples/uneven/joinable

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <cstdlib>
#include <iostream>
#include <memory>
#include <utility>

#include "lockstep/join/join.h"

namespace {

class RunningMean : public lockstep::Joinable {
 public:
  explicit RunningMean(lockstep::World world) : world_(std::move(world)) {}

  // Collective.
  void observe(const at::Tensor& values) {
    lockstep::Join::notify_join_context(*this);
    add(values.sum().item<double>(), static_cast<double>(values.numel()));
  }

  double mean() const { return totals_[0].item<double>() / totals_[1].item<double>(); }

  // The all-reduce alone would be served without a hook. The hook is what lets a joined rank keep
  // the result.
  std::unique_ptr<lockstep::JoinHook> join_hook() override {
    struct Hook : lockstep::JoinHook {
      explicit Hook(RunningMean& owner) : owner(owner) {}
      void main_hook() override { owner.add(0, 0); }
      RunningMean& owner;
    };
    return std::make_unique<Hook>(*this);
  }

 private:
  void add(double sum, double count) {
    const at::Tensor update = at::full({2}, sum, at::kDouble);
    update[1].fill_(count);
    world_.all_reduce(update);
    totals_ += update;
  }

  lockstep::World world_;
  at::Tensor totals_ = at::zeros({2}, at::kDouble);
};

}  // namespace

int main() {
  const lockstep::World world = lockstep::init();
  RunningMean inputs(world);

  // Rank r has r + 1 batches, all of value r.
  lockstep::Join join(world, {&inputs});
  for (int batch = 0; batch <= world.rank(); ++batch) inputs.observe(at::full({4}, world.rank()));
  const int last = join.finish();

  const double expected = 2.0 * (world.size() - 1) / 3;
  std::cout << "the mean is " << inputs.mean() << ", and rank " << last << " joined last\n";
  return std::abs(inputs.mean() - expected) < 1e-12 ? EXIT_SUCCESS : EXIT_FAILURE;
}
