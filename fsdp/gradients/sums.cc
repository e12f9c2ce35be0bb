#include "lockstep/fsdp/gradients/sums.h"

#include <utility>

namespace lockstep::internal {

Sums::Sums(ModelContext& context)
    : context_(context),
      flats_(context.layout.flats.size()),
      factors_(context.layout.parameters.size()),
      is_averaged_(context.layout.parameters.size()) {}

const Slab& Sums::open(int flat, Covers after) {
  const Flat& shape = context_.layout.flats[flat];
  apply_factors(shape);
  for (const int parameter : shape.parameters) is_averaged_[parameter] = false;
  FlatState& state = flats_[flat];
  if (!state.sum.defined())
    state.sum = context_.offloader->allocate(shape.tier, shape.owned.size(), shape.master_dtype);
  state.covers = after;
  return state.sum;
}

const Slab& Sums::open_to_replicas(int flat) {
  flats_[flat].covers = Covers::kEveryRank;
  return flats_[flat].sum;
}

std::vector<Slab> Sums::take_to_average(std::span<const int> parameters) {
  std::vector<Slab> sums;
  for (const int parameter : parameters) {
    if (!is_averaged_[parameter] && sum_of(parameter).numel() > 0)
      sums.push_back(sum_of(parameter));
    is_averaged_[parameter] = true;
  }
  return sums;
}

Gradient Sums::gradient(int parameter, double scale) const {
  return {parameter, sum_of(parameter), scale, factors_[parameter]};
}

void Sums::multiply(std::span<const Gradient> gradients, const at::Tensor& factor) {
  // Those that shared a factor go on sharing one, so that they are updated together.
  for_each_factor(gradients, [&](std::span<const Gradient> run) {
    const at::Tensor product = run[0].factor.defined() ? run[0].factor.mul(factor) : factor;
    for (const Gradient& gradient : run) factors_[gradient.parameter] = product;
  });
}

void Sums::forget_factor(int parameter) {
  at::Tensor& factor = factors_[parameter];
  if (factor.defined()) factor = factor.mul(0).add_(1);  // A NaN stays.
}

void Sums::clear(std::span<const int> parameters, absl::FunctionRef<void()> await_reduces) {
  const Layout& layout = context_.layout;
  std::vector<std::size_t> cleared(flats_.size());
  for (const int parameter : parameters) {
    const int flat = layout.parameters[parameter].flat;
    factors_[parameter].reset();
    if (++cleared[flat] == layout.flats[flat].parameters.size())
      flats_[flat].covers = Covers::kNothing;
  }
  // Flats that are only partly cleared go on being added to.
  for (const int parameter : parameters) {
    if (covers(layout.parameters[parameter].flat) == Covers::kNothing) continue;
    await_reduces();
    const Slab sum = sum_of(parameter);
    context_.streams.run(Stream::kCompute, "zero", {.writes = {sum.use()}}, [&] {
      context_.offloader->sweep(sum, Access::kWrite, [](const at::Tensor& part) { part.zero_(); });
    });
  }
}

std::int64_t Sums::bytes() const {
  std::int64_t bytes = 0;
  for (const FlatState& state : flats_) bytes += state.sum.bytes();
  return bytes;
}

Slab Sums::sum_of(int parameter) const {
  const FlatState& state = flats_[context_.layout.parameters[parameter].flat];
  TORCH_INTERNAL_ASSERT(state.covers != Covers::kNothing);
  return context_.layout.owned_view(parameter, state.sum);
}

void Sums::apply_factors(const Flat& flat) {
  Offloader& offloader = *context_.offloader;
  for (const int parameter : flat.parameters) {
    if (!factors_[parameter].defined()) continue;
    const Slab sum = sum_of(parameter);
    context_.streams.run(Stream::kCompute, "scale", {.writes = {sum.use()}}, [&] {
      const at::Tensor factor = std::exchange(factors_[parameter], {}).to(offloader.home());
      offloader.sweep(sum, Access::kUpdate, [&](const at::Tensor& part) { part.mul_(factor); });
    });
  }
}

}  // namespace lockstep::internal
