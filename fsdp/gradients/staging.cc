#include "lockstep/fsdp/gradients/staging.h"

#include <algorithm>
#include <utility>

#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {
namespace {

// Autograd may give one tensor to several nodes, or pass on the user's own, and whoever else has it
// may change it before it is reduced.
bool is_shared(const at::Tensor& gradient) {
  if (!gradient.has_storage() || gradient.use_count() > 1) return true;
  if (!gradient.is_view()) return gradient.storage().use_count() > 1;
  return gradient._base().use_count() > 1 || gradient.storage().use_count() > 2;
}

}  // namespace

Staging::Staging(ModelContext& context)
    : context_(context),
      flats_(context.layout.flats.size()),
      is_staged_(context.layout.parameters.size()) {}

void Staging::hold(int parameter, const at::Tensor& gradient) {
  flats_[context_.layout.parameters[parameter].flat].held.push_back(
      {parameter, is_shared(gradient) ? gradient.clone() : gradient});
}

void Staging::accumulate(int flat) {
  stage(flat, at_least_float(context_.layout.flats[flat].reduce_dtype));
}

void Staging::stage_to_send(int flat) {
  const at::ScalarType dtype = context_.layout.flats[flat].reduce_dtype;
  stage(flat, needs_sums(flats_[flat].held) ? at_least_float(dtype) : dtype);
}

void Staging::stage(int flat, at::ScalarType dtype) {
  FlatState& state = flats_[flat];
  if (state.held.empty()) return;
  const bool is_new = !state.staged.defined();
  if (is_new) state.staged = acquire(flat, dtype);
  const std::vector<HeldGradient> held = std::exchange(state.held, {});
  context_.streams.run(Stream::kCompute, "stage", {.writes = {state.staged}},
                       [&] { add_to_buffer(context_.layout, held, state.staged, is_new); });
  for (const HeldGradient& one : held) is_staged_[one.parameter] = true;
}

bool Staging::can_lend(int flat) const {
  return !flats_[flat].staged.defined() && can_fragment(context_.layout, flats_[flat].held);
}

FragmentedGradients Staging::take_fragments(int flat) {
  return fragment(context_.layout, std::exchange(flats_[flat].held, {}));
}

at::Tensor Staging::take_buffer(int flat) {
  stage_to_send(flat);
  for (const int parameter : context_.layout.flats[flat].parameters) is_staged_[parameter] = false;
  at::Tensor staged = std::exchange(flats_[flat].staged, {});
  const at::ScalarType dtype = context_.layout.flats[flat].reduce_dtype;
  if (staged.scalar_type() == dtype) return staged;
  at::Tensor narrow = acquire(flat, dtype);
  context_.streams.run(Stream::kCompute, "round", {.reads = {staged}, .writes = {narrow}},
                       [&] { kernels::cast(narrow, staged); });
  release(staged);
  return narrow;
}

at::Tensor Staging::zeros(int flat) {
  at::Tensor buffer = acquire(flat, context_.layout.flats[flat].reduce_dtype);
  zero(buffer);
  return buffer;
}

void Staging::clear(std::span<const int> parameters) {
  const Layout& layout = context_.layout;
  for (const int parameter : parameters) {
    FlatState& state = flats_[layout.parameters[parameter].flat];
    if (is_staged_[parameter]) zero(layout.parameters[parameter].in(state.staged));
    is_staged_[parameter] = false;
    std::erase_if(state.held, [&](const HeldGradient& one) { return one.parameter == parameter; });
  }
  for (int flat = 0; flat < layout.flat_count(); ++flat) {
    if (flats_[flat].staged.defined() &&
        std::ranges::none_of(layout.flats[flat].parameters, [&](int i) { return is_staged_[i]; })) {
      release(std::exchange(flats_[flat].staged, {}));
    }
  }
}

std::int64_t Staging::unreduced_bytes() const {
  std::int64_t bytes = 0;
  for (int index = 0; index < context_.layout.flat_count(); ++index) {
    const Flat& flat = context_.layout.flats[index];
    if (has_unreduced(index)) bytes += flat.bytes(at_least_float(flat.reduce_dtype));
  }
  return bytes;
}

at::Tensor Staging::acquire(int flat, at::ScalarType dtype) {
  return context_.pool.acquire(context_.layout.flats[flat].numel, dtype, Stream::kCompute);
}

void Staging::release(const at::Tensor& buffer) {
  context_.pool.release(buffer, Stream::kCompute, context_.streams.record(Stream::kCompute));
}

void Staging::zero(const at::Tensor& tensor) {
  context_.streams.run(Stream::kCompute, "zero", {.writes = {tensor}}, [&] { tensor.zero_(); });
}

}  // namespace lockstep::internal
