// Options of a user's type, whose fields Lockstep cannot name.

#pragma once

#include <torch/optim/optimizer.h>
#include <string>

#include "lockstep/fsdp/optim/wrapped_type.h"

namespace lockstep::internal {

// What their serialize() writes. Empty if they are libtorch's, or have none.
std::string read_own_options(const torch::optim::OptimizerOptions& options,
                             const OptionsType& type);
void write_own_options(torch::optim::OptimizerOptions& options, const std::string& bytes);

// The object's address and bytes, which tell whether it has changed.
std::string memory_of(const torch::optim::OptimizerOptions& options, const OptionsType& type);
// The same, apart from the learning rate, for options that can be neither sent nor saved. Empty for
// any other.
std::string opaque_memory_of(torch::optim::OptimizerOptions& options, const OptionsType& type);

}  // namespace lockstep::internal
