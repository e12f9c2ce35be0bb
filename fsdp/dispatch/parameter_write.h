#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "lockstep/fsdp/engine/paged_model.h"
#include "lockstep/fsdp/libtorch/operator_traits.h"

namespace lockstep::internal {

// Lets an operator write a sharded parameter, or a view of one. The operator gets a stand-in that
// is whole and in master precision, and commit() passes the result on to the shards. Both the
// constructor and commit() are meetings, so all ranks keep one model, and joined ranks need not
// know the operator.
class ParameterWrite {
 public:
  explicit ParameterWrite(at::Tensor target);

  const at::Tensor& target() const { return target_; }
  const at::Tensor& stand_in() const { return stand_in_; }
  void commit() const;

 private:
  at::Tensor target_;
  std::shared_ptr<PagedModel> model_;
  int flat_;
  Range range_;
  at::Tensor values_;
  at::Tensor stand_in_;
};

// Puts a stand-in in place of each paged tensor that an operator writes. If the operator then
// writes in master precision, what it reads is given in master precision too: a moving average of
// parameters must not be one of their roundings.
std::vector<ParameterWrite> divert_writes(const OperatorTraits& traits,
                                          std::span<c10::IValue> arguments);

}  // namespace lockstep::internal
