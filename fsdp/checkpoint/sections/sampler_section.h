#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "lockstep/fsdp/checkpoint/sections/section.h"
#include "lockstep/join/distributed_sampler.h"

namespace lockstep::internal {

// `batches` returns how many this rank has trained in the current pass.
Section sampler_section(const std::string& name, Runtime& runtime,
                        const DistributedSampler& sampler, std::function<std::size_t()> batches);

}  // namespace lockstep::internal
