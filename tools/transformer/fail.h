#pragma once

#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace transformer {

/// Ends the run with a message for the user, joined from `parts`.
template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(absl::StrCat(parts...));
}

}  // namespace transformer
