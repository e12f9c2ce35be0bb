// The subcommands. Each is in NAME_command.cc.
#pragma once

#include "lockstep/tools/cli/command.h"

namespace lockstep::internal::cli {

int doctor_command(Arguments arguments);
int io_bench_command(Arguments arguments);
int k8s_command(Arguments arguments);
int logs_command(Arguments arguments);
int plan_command(Arguments arguments);
int run_command(Arguments arguments);
int sbatch_command(Arguments arguments);

}  // namespace lockstep::internal::cli
