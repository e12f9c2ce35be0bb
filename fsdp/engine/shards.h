#pragma once

#include <ATen/core/Tensor.h>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <cstdint>
#include <functional>
#include <utility>
#include "absl/functional/function_ref.h"
#include "lockstep/fsdp/engine/initial_values.h"
#include "lockstep/fsdp/layout/model_context.h"
#include "lockstep/fsdp/paging/pager.h"

namespace lockstep::internal {

// One model's master values on one rank. Every change of them comes through here, inside a meeting,
// and keeps the rounded shards and the gathered copies in step.
class Shards {
 public:
  Shards(ModelContext& context, Pager& pager, std::function<void()> before_change)
      : context_(context), pager_(pager), before_change_(std::move(before_change)) {}

  // Collective.
  void take_from_module(const std::weak_ptr<PagedModel>& model);

  // A parameter in its whole shape. Other ranks serve this, as they do a gather.
  at::Tensor copy(int parameter);
  at::Tensor serve_copy(int parameter);

  // Two meetings. The first returns a range of a flat, and the second replaces it with the first
  // active rank's `values`.
  at::Tensor read(int flat, const Range& range);
  void write(int flat, const Range& range, const at::Tensor& values);
  // A meeting. Replaces a spread parameter with the first active rank's, which is in its whole
  // shape.
  void write_spread(int parameter, const at::Tensor& whole);
  void attend(const Meeting& meeting, const Attendance& attendance);

  // How often they have been changed, which is the same on all ranks.
  std::int64_t change_count() const { return change_count_; }
  // Throws if they cannot all be changed now.
  void check_changeable() const { pager_.check_unpinned(); }
  // For the body of a meeting. Drops what was gathered, runs `write` on the compute stream, and
  // then rounds the flats `to_round`.
  void change(const char* label, const Uses& uses, const std::vector<int>& to_round,
              absl::FunctionRef<void()> write);
  // The same, for a load that fills `parameters`.
  void load(const std::vector<int>& parameters, absl::FunctionRef<void()> write);

 private:
  Meeting meeting(Call call, int flat, const Range& range) const;
  void store(int index, const Range& range, const at::Tensor& values, const RankSet& active);
  void store_spread(int parameter, const at::Tensor& whole, const RankSet& active);
  void keep(int index, const Range& range, const at::Tensor& values);
  void round(const Flat& flat);

  ModelContext& context_;
  Pager& pager_;
  std::function<void()> before_change_;
  std::int64_t change_count_ = 0;
  std::optional<InitialValues> initial_;  // While the model awaits its load.
};

}  // namespace lockstep::internal
