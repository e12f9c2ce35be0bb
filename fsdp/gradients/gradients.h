#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "lockstep/fsdp/gradients/gradient.h"
#include "lockstep/fsdp/gradients/ledger.h"
#include "lockstep/fsdp/gradients/reducer.h"
#include "lockstep/fsdp/gradients/staging.h"
#include "lockstep/fsdp/gradients/sums.h"
#include "lockstep/fsdp/layout/model_context.h"
#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {

// What can be done with a model's gradients once backward is over. All ranks, joined ones too, make
// the same calls, in the body of a meeting.
class Gradients {
 public:
  Gradients(ModelContext& context, Staging& staging, Sums& sums, Reducer& reducer, Ledger& ledger)
      : context_(context), staging_(staging), sums_(sums), reducer_(reducer), ledger_(ledger) {}

  // What an active rank brings to a meeting whose Attendance is then passed to a call below. That
  // spares the meeting a second round.
  Tally tally() const;

  void set_divide_factor(std::optional<double> factor) { divide_factor_ = factor; }

  // Reduces what any rank has not, and works out what to divide by. A Share per parameter.
  std::vector<Ledger::Share> complete(const Attendance& attendance);
  // Those of `parameters` that have a gradient.
  std::vector<Gradient> of(const std::vector<int>& parameters,
                           const std::vector<Ledger::Share>& shares) const;

  // Returns the norm before clipping.
  at::Tensor clip(const Attendance& attendance, const std::vector<int>& parameters, double max_norm,
                  double norm_type);
  void clamp(const Attendance& attendance, const std::vector<int>& parameters, double limit);
  // Divides by `loss_scale`. Returns a bool scalar for whether any value was not finite, in which
  // case the next step leaves these parameters alone.
  at::Tensor unscale(const Attendance& attendance, const std::vector<int>& parameters,
                     const at::Tensor& loss_scale);
  // One gradient, whole and in its parameter's shape, or an undefined tensor.
  at::Tensor whole(const Attendance& attendance, int parameter);
  // Replaces a gradient with the first active rank's `values`, as whole() gave them. They are
  // undefined on a rank that has joined.
  void replace(const Attendance& attendance, int parameter, const at::Tensor& values);

  void clear(const std::vector<int>& parameters);

 private:
  // The ledger's, and then for each flat whether it has yet to be reduced.
  std::vector<double> counts() const;

  // Of a flat whose replicas are kept apart for some of its parameters.
  void average_the_rest(int flat, const std::vector<Ledger::Share>& shares);
  std::vector<Gradient> of_all_replicas(const Attendance& attendance,
                                        const std::vector<int>& parameters);
  at::Tensor norm(std::span<const Gradient> gradients, double norm_type);
  // Combines what `measure` gives for the parts of the gradients' sums, as a double on the device.
  // Combined over the copy group, that has each element once. `op` is kSum or kMax.
  using Measure =
      absl::FunctionRef<at::Tensor(std::span<const kernels::ScaledTensor>, c10::Device)>;
  at::Tensor total(const char* label, std::span<const Gradient> gradients, Measure measure,
                   ReduceOp op);
  void combine_over_copy(const char* label, const at::Tensor& values, ReduceOp op);
  // The factor stays on the device. Where `valid` is false it becomes NaN, on which optimizers
  // skip.
  void scale(std::span<const Gradient> gradients, const at::Tensor& factor,
             const at::Tensor& valid);

  ModelContext& context_;
  Staging& staging_;
  Sums& sums_;
  Reducer& reducer_;
  Ledger& ledger_;
  std::optional<double> divide_factor_;
};

}  // namespace lockstep::internal
