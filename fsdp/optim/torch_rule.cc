#include <cmath>
#include <utility>

#include "lockstep/fsdp/optim/update_rule.h"
#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {
namespace {

class TorchRule final : public UpdateRule {
 public:
  explicit TorchRule(std::unique_ptr<torch::optim::Optimizer> optimizer)
      : optimizer_(std::move(optimizer)) {}

  void update(std::span<const Group> groups) override {
    at::Tensor factor;
    double clipping = 1;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      torch::optim::OptimizerParamGroup& shards = optimizer_->param_groups()[i];
      shards.set_options(groups[i].options->clone());
      for (const Gradient& gradient : groups[i].gradients) {
        if (!gradient.factor.is_same(factor)) {
          // A stock optimizer cannot skip on the device, so after clipping the host must look.
          factor = gradient.factor;
          clipping = factor.defined() ? factor.item<double>() : 1;
        }
        if (!std::isfinite(clipping)) continue;
        kernels::cast(gradient.sum, gradient.sum, gradient.scale * clipping);
        shards.params()[gradient.index].mutable_grad() = gradient.sum;
      }
    }
    optimizer_->step();
    optimizer_->zero_grad();
  }

 private:
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace

std::unique_ptr<UpdateRule> make_torch_rule(std::unique_ptr<torch::optim::Optimizer> optimizer) {
  return std::make_unique<TorchRule>(std::move(optimizer));
}

}  // namespace lockstep::internal
