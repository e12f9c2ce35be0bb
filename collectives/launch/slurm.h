#pragma once

#include <string>
#include <string_view>

namespace lockstep::internal {

// The first of a compressed list: "gpu-01" for "gpu-[01-04,9],cpu7". Throws if it is malformed.
std::string first_slurm_node(std::string_view list);

// A node's name need not be a host's. If it does not resolve, this asks scontrol for its address.
std::string slurm_address(const std::string& node);

}  // namespace lockstep::internal
