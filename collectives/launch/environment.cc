#include "lockstep/collectives/launch/environment.h"

#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {

std::optional<std::string> text_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> number_variable(const char* name, int least, int most) {
  const std::optional<std::string> text = text_variable(name);
  if (!text) return std::nullopt;
  int value = 0;
  if (!absl::SimpleAtoi(*text, &value)) {
    throw Error(absl::StrCat(name, " is '", *text, "', which is not a whole number"));
  }
  if (value < least || value > most) {
    throw Error(absl::StrCat(name, " is ", value, ", but must be from ", least, " to ", most));
  }
  return value;
}

}  // namespace lockstep::internal
