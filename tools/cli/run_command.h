#pragma once

#include "lockstep/tools/cli/command.h"

namespace lockstep::internal::cli {

// `lockstep run`.
int run_command(Arguments arguments);

}  // namespace lockstep::internal::cli
