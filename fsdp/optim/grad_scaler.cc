#include "lockstep/fsdp/optim/grad_scaler.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/fsdp/optim/sharded_optimizer.h"

namespace lockstep {
namespace internal {

// Unscaling and updating are meetings, so a joined rank's scale keeps up. Every decision is made on
// the device, from flags that all ranks have summed.
class ShardedScaler final : public Participant {
 public:
  ShardedScaler(World world, const GradScalerOptions& options, CallSite site)
      : world_(std::move(world)), options_(options) {
    if (!std::isfinite(options.init_scale()) || options.init_scale() <= 0 ||
        !(options.growth_factor() >= 1) || !(options.backoff_factor() > 0) ||
        options.backoff_factor() >= 1 || options.growth_interval() < 1) {
      throw Error(
          "GradScalerOptions need a positive init_scale and growth_interval, a growth_factor of at "
          "least 1, and a backoff_factor between 0 and 1");
    }
    const Runtime::Lock lock = runtime().enter();
    scale_ = at::full({}, enabled() ? options.init_scale() : 1,
                      at::dtype(at::kDouble).device(runtime().device()));
    good_steps_ = at::zeros({}, scale_.options().dtype(at::kLong));
    runtime().sequencer().meet_to_create(
        absl::StrCat("GradScaler(", options.init_scale(), ", ", options.growth_factor(), ", ",
                     options.backoff_factor(), ", ", options.growth_interval(),
                     enabled() ? ")" : ", disabled)"),
        site, [&] { id_ = runtime().sequencer().add_borrowed(*this); });
  }
  ShardedScaler(const ShardedScaler&) = delete;
  ShardedScaler& operator=(const ShardedScaler&) = delete;
  ~ShardedScaler() override {
    const Runtime::Lock lock(runtime());
    runtime().sequencer().remove(id_);
  }

  bool enabled() const { return options_.enabled(); }
  const at::Tensor& scale() const { return scale_; }
  const at::Tensor& good_steps() const { return good_steps_; }

  bool has_unscaled(const ShardedOptimizer& optimizer) const {
    const auto found = unscaled_before_step_.find(optimizer.id());
    return found != unscaled_before_step_.end() && found->second == optimizer.step_count();
  }

  void unscale(ShardedOptimizer& optimizer, CallSite site) {
    if (has_unscaled(optimizer)) throw Error("unscale_ has been called already for this step");
    meet(Meeting::of(id_, kUnscale,
                     on_scaler(absl::StrCat("unscale_(optimizer #", optimizer.id(), ")")),
                     optimizer.id()),
         site, [&] { return optimizer.tally(); });
  }

  void update(CallSite site) {
    meet(Meeting::of(id_, kUpdate, on_scaler("update()")), site, [] { return Tally(); });
  }

  void attend(const Meeting& meeting, const Attendance& attendance) override {
    if (meeting.kind == kUpdate) {
      adjust_scale();
      return;
    }
    const auto id = decode<ParticipantId>(meeting.arguments);
    auto& optimizer =
        dynamic_cast<ShardedOptimizer&>(*runtime().sequencer().find(id, meeting.description));
    const at::Tensor overflowed = optimizer.unscale(attendance, scale_);
    overflowed_ = overflowed_.defined() ? overflowed_.logical_or(overflowed) : overflowed;
    unscaled_before_step_[id] = optimizer.step_count();
  }

 private:
  enum Kind : std::uint8_t { kUnscale, kUpdate };

  Runtime& runtime() const { return WorldAccess::runtime(world_); }

  std::string on_scaler(const std::string& call) const {
    return absl::StrCat(call, " on scaler #", id_);
  }

  void meet(const Meeting& meeting, CallSite site, Sequencer::MakeTally make_tally) {
    if (!enabled()) return;
    const Runtime::Lock lock = runtime().enter();
    runtime().sequencer().meet(
        meeting, site, [&](const Attendance& attendance) { attend(meeting, attendance); },
        make_tally);
  }

  void adjust_scale() {
    unscaled_before_step_.clear();
    if (!overflowed_.defined()) return;
    const at::Tensor fine = std::exchange(overflowed_, {}).logical_not();
    const at::Tensor streak = good_steps_.add(1).mul(fine);
    const at::Tensor stays = streak.lt(options_.growth_interval());
    const at::Tensor grown =
        scale_.mul(options_.growth_factor()).clamp_max(std::numeric_limits<float>::max());
    scale_ = scale_.where(stays, grown).where(fine, scale_.mul(options_.backoff_factor()));
    good_steps_ = streak.mul(stays);
  }

  World world_;
  GradScalerOptions options_;
  ParticipantId id_ = 0;
  at::Tensor scale_;
  at::Tensor good_steps_;
  at::Tensor overflowed_;  // Since the last update; undefined if nothing was unscaled.
  std::map<ParticipantId, std::int64_t> unscaled_before_step_;  // By optimizer.
};

}  // namespace internal

GradScaler::GradScaler(const World& world, const GradScalerOptions& options, CallSite site)
    : impl_(std::make_unique<internal::ShardedScaler>(world, options, site)) {}
GradScaler::GradScaler(GradScaler&& other) noexcept = default;
GradScaler& GradScaler::operator=(GradScaler&& other) noexcept = default;
GradScaler::~GradScaler() = default;

at::Tensor GradScaler::scale(const at::Tensor& loss) const {
  if (!impl_->enabled()) return loss;
  const at::ScalarType dtype = c10::promoteTypes(loss.scalar_type(), at::kFloat);
  return loss.to(dtype).mul(impl_->scale().to(dtype));
}

void GradScaler::unscale_(Optimizer& optimizer, CallSite site) {
  impl_->unscale(*optimizer.impl_, site);
}

void GradScaler::step(Optimizer& optimizer, CallSite site) {
  if (!impl_->has_unscaled(*optimizer.impl_)) unscale_(optimizer, site);
  optimizer.step(site);
}

void GradScaler::update(CallSite site) { impl_->update(site); }

std::pair<at::Tensor, at::Tensor> GradScaler::state() const {
  if (!impl_->enabled()) return {};
  return {impl_->scale(), impl_->good_steps()};
}

at::Tensor GradScaler::get_scale() const { return impl_->scale().clone(); }

}  // namespace lockstep
