#pragma once

#include <optional>
#include <string>

namespace lockstep::internal {

// Nothing if it is unset or empty.
std::optional<std::string> text_variable(const char* name);
// Throws unless it is a whole number within these bounds.
std::optional<int> number_variable(const char* name, int least, int most);

}  // namespace lockstep::internal
