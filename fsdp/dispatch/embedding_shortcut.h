#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <span>

#include "lockstep/fsdp/engine/paged_model.h"

namespace lockstep::internal {

// An embedding's gradient is a few rows, which libtorch spreads into a tensor the size of the
// table. If the table is tied to the output head, it then adds the two gradients into a third. The
// shortcut has aten::embedding produce only the rows, and hands them straight to the reducer.
class EmbeddingShortcut {
 public:
  // Changes the operator's `arguments`, if the shortcut applies to them.
  explicit EmbeddingShortcut(std::span<c10::IValue> arguments);

  void attach_to(const at::Tensor& output) const;

 private:
  std::shared_ptr<PagedModel> model_;
  int parameter_ = 0;
};

}  // namespace lockstep::internal
