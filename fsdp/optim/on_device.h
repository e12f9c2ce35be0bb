#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <utility>

#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

// A slab's values on the world's device, for a rule that sends them: its own memory if that is
// there, or else a copy. For a task on the compute stream.
class OnDevice {
 public:
  OnDevice(ModelContext& context, Slab slab)
      : offloader_(*context.offloader), slab_(std::move(slab)) {
    if (slab_.tier() == Tier::kDevice) {
      values_ = slab_.memory();
      return;
    }
    values_ = at::empty({slab_.numel()}, at::dtype(slab_.dtype()).device(context.runtime.device()));
    if (slab_.numel() > 0) offloader_.load(Stream::kCompute, values_, slab_);
  }

  const at::Tensor& operator*() const { return values_; }
  const at::Tensor* operator->() const { return &values_; }
  // After a change.
  void store() const {
    if (slab_.tier() != Tier::kDevice && slab_.numel() > 0)
      offloader_.store(Stream::kCompute, slab_, values_);
  }

 private:
  Offloader& offloader_;
  Slab slab_;
  at::Tensor values_;
};

}  // namespace lockstep::internal
