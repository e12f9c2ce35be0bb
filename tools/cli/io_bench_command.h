#pragma once

#include "lockstep/tools/cli/command.h"

namespace lockstep::internal::cli {

int io_bench_command(Arguments arguments);

}  // namespace lockstep::internal::cli
