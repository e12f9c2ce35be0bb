#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

#include "lockstep/offload/io/io_engine.h"

namespace lockstep::internal {

// Moves a tensor of bytes, on any device, through the two halves of the host tensor `staging`: one
// is copied while the other is on its way to or from the file. It blocks.
void transfer_staged(IoEngine& engine, IoCall call, const std::shared_ptr<const IoFile>& file,
                     const at::Tensor& bytes, std::int64_t offset, const at::Tensor& staging);

}  // namespace lockstep::internal
