#pragma once

#include <string>
#include <vector>

namespace lockstep::internal::cli {

struct Check {
  std::string subject;
  std::string found;
  std::string fix{};  // Empty if all is well.
  bool is_fatal = false;
};

// What `lockstep doctor` can tell without other ranks.
std::vector<Check> check_host();

}  // namespace lockstep::internal::cli
