// Lets a meeting fail on one rank without failing the world: the others learn of it at the next
// agreed point, and all leave the meeting together.
#pragma once

#include <exception>
#include <string>

#include "absl/functional/function_ref.h"
#include "lockstep/collectives/runtime.h"

namespace lockstep::internal {

// Collective. Runs `local`, which must not communicate. If it throws on any rank, all ranks leave
// the enclosing recoverable() with that error.
void all_or_none(Runtime& runtime, absl::FunctionRef<void()> local);

// Runs `body`, and returns the error that all_or_none() ended it with, or null.
std::exception_ptr recoverable(absl::FunctionRef<void()> body);

// Collective. Holds a meeting that needs every rank, and throws what recoverable() returns.
void meet_everyone(Runtime& runtime, const std::string& call, CallSite site,
                   absl::FunctionRef<void()> body);

}  // namespace lockstep::internal
