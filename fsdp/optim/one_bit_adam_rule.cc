// 1-bit Adam, of Tang and others. The frozen variance is the same on all replicas, so the momentum
// can be divided by its root before it is compressed. The error then falls evenly on all updates,
// and is not blown up where the variance is small.
#include "lockstep/fsdp/optim/one_bit_adam_rule.h"

#include <torch/optim/adamw.h>
#include <algorithm>
#include <cmath>
#include <map>
#include <utility>
#include <vector>

#include "lockstep/fsdp/optim/adamw_rule.h"
#include "lockstep/fsdp/optim/on_device.h"
#include "lockstep/fsdp/optim/one_bit_mean.h"
#include "lockstep/fsdp/optim/rule_options.h"

namespace lockstep::internal {
namespace {

// Parameters are cut into pieces that suit a CPU's cache, or are worth a GPU's launches. A wave of
// them shares two collectives, and bounds the memory.
constexpr std::int64_t kPieceOnCpu = 1 << 18;
constexpr std::int64_t kPieceOnGpu = 1 << 24;
constexpr std::int64_t kPiecesInWave = 8;

const OneBitAdamOptions& as_one_bit(const torch::optim::OptimizerOptions& options) {
  return dynamic_cast<const OneBitAdamOptions&>(options);
}

std::unique_ptr<torch::optim::AdamWOptions> warm_up_of(const OneBitAdamOptions& options) {
  return std::make_unique<torch::optim::AdamWOptions>(torch::optim::AdamWOptions(options.lr())
                                                          .betas(options.betas())
                                                          .eps(options.eps())
                                                          .weight_decay(options.weight_decay()));
}

class OneBitAdamRule final : public UpdateRule {
 public:
  explicit OneBitAdamRule(ModelState& model)
      : context_(model.context), adamw_(make_adamw_rule(model)) {}

  std::string describe() const override { return "1-bit Adam"; }

  void check_options(const torch::optim::OptimizerOptions& options) const override {
    const OneBitAdamOptions& own = as_one_bit(options);
    adamw_->check_options(*warm_up_of(own));
    if (own.compress_after() < 1)
      throw Error(
          c10::str("1-bit Adam needs a compress_after of at least 1, not ", own.compress_after()));
    if (own.eps() == 0) throw Error("1-bit Adam needs an eps above 0");
  }

  void add_groups(std::span<const NewGroup> /*groups*/) override {}
  int moment_count(std::size_t /*group*/,
                   const torch::optim::OptimizerOptions& /*options*/) override {
    return 3;
  }
  bool takes_replicas_apart(const torch::optim::OptimizerOptions& options,
                            std::int64_t steps) const override {
    return steps >= as_one_bit(options).compress_after();
  }

  void update(const Step& step) override {
    Step warming;
    for (const Group& group : step.groups) {
      const OneBitAdamOptions& options = as_one_bit(*group.options);
      check_options(options);
      if (takes_replicas_apart(options, step.count)) {
        for_each_finite(group.targets,
                        [&](const Target& target, double scale) { begin(target, scale, options); });
      } else {
        for (const Target& target : group.targets) frozen_.erase(target.parameter);
        warming.groups.push_back({warm_up_of(options), group.targets});
      }
    }
    finish_wave();
    adamw_->update(warming);
  }

  State state(int parameter) override {
    const auto found = frozen_.find(parameter);
    return found != frozen_.end() ? found->second : adamw_->state(parameter);
  }

  void set_state(int parameter, State state) override {
    frozen_.erase(parameter);
    if (state.residual.defined()) frozen_[parameter] = state;
    adamw_->set_state(parameter, std::move(state));
  }

 private:
  struct Piece {
    const OneBitAdamOptions* options;
    Slab param;
    OnDevice momentum;  // Over `root`, until the wave ends.
    at::Tensor root;    // Of the variance.
    std::optional<OnDevice> residual;
  };

  // It shares AdamW's moments, and its count stays that of the variance.
  const State& frozen_state(const Target& target) {
    if (const auto found = frozen_.find(target.parameter); found != frozen_.end())
      return found->second;
    const auto zeros = [&] {
      return context_.offloader->zeros(context_.settings.tiers.state, target.param.numel(),
                                       target.param.dtype());
    };
    State state = adamw_->state(target.parameter);
    if (!state.step) {
      state = {0, {{"exp_avg", zeros()}, {"exp_avg_sq", zeros()}}};
      adamw_->set_state(target.parameter, state);
    }
    if (context_.replica_group.size() > 1) state.residual = zeros();
    return frozen_[target.parameter] = state;
  }

  void begin(const Target& target, double scale, const OneBitAdamOptions& options) {
    const State& state = frozen_state(target);
    const auto [beta1, beta2] = options.betas();
    const double correction =
        1 - std::pow(beta2, static_cast<double>(std::max<std::int64_t>(*state.step, 1)));
    // Adam's own variance would never let a gradient be more than 1 / sqrt(1 - beta2) times its
    // root. One replica's is noisier by the root of their number.
    const double most =
        std::sqrt((target.is_replicas_own ? context_.replica_group.size() : 1) / (1 - beta2));
    const std::int64_t length = context_.runtime.device().is_cpu() ? kPieceOnCpu : kPieceOnGpu;
    for (std::int64_t first = 0; first < target.param.numel(); first += length) {
      const auto piece_of = [&](const Slab& slab) {
        return slab.narrow(first, std::min(length, slab.numel() - first));
      };
      Piece& piece =
          wave_.emplace_back(Piece{&options,
                                   piece_of(target.param),
                                   {context_, piece_of(state.moments.at("exp_avg"))},
                                   OnDevice(context_, piece_of(state.moments.at("exp_avg_sq")))
                                       ->div(correction)
                                       .sqrt_()
                                       .add_(options.eps()),
                                   std::nullopt});
      const OnDevice gradient(context_, piece_of(target.sum));
      piece.momentum->div_(piece.root)
          .lerp_(gradient->mul_(scale).div_(piece.root).clamp_(-most, most), 1 - beta1);
      if (target.is_replicas_own) piece.residual.emplace(context_, piece_of(state.residual));
      wave_elements_ += piece.param.numel();
      if (wave_elements_ >= kPiecesInWave * length) finish_wave();
    }
  }

  void finish_wave() {
    const std::vector<Piece> wave = std::exchange(wave_, {});
    wave_elements_ = 0;
    std::vector<OneBitOperand> operands;
    for (const Piece& piece : wave) {
      if (piece.residual) operands.push_back({*piece.momentum, **piece.residual});
    }
    one_bit_mean(context_, operands);
    for (const auto& [options, slab, momentum, root, residual] : wave) {
      const OnDevice param(context_, slab);
      param->mul_(1 - (options->lr() * options->weight_decay()))
          .add_(momentum->clamp(-1, 1), -options->lr());
      param.store();
      momentum->mul_(root);
      momentum.store();
      if (residual) residual->store();
    }
  }

  ModelContext& context_;
  std::unique_ptr<UpdateRule> adamw_;
  std::map<int, State> frozen_;  // By parameter.
  std::vector<Piece> wave_;
  std::int64_t wave_elements_ = 0;
};

}  // namespace

std::unique_ptr<UpdateRule> make_one_bit_adam_rule(ModelState& model) {
  return std::make_unique<OneBitAdamRule>(model);
}

}  // namespace lockstep::internal
