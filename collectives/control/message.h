#pragma once

#include <c10/util/Exception.h>

#include <exception>

namespace lockstep::internal {

// An exception's text, without the backtrace that libtorch's have.
inline const char* message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

}  // namespace lockstep::internal
