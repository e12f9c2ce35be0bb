#include "lockstep/tools/cli/run_command.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/tools/cli/cores.h"
#include "lockstep/tools/cli/flags.h"
#include "lockstep/tools/cli/launch.h"
#include "lockstep/tools/cli/posix.h"

namespace lockstep::internal::cli {
namespace {

constexpr int kMostRanks = 1024;
constexpr const char* kHelp = R"(Usage: lockstep run --nproc=N [FLAG...] -- PROGRAM [ARGUMENT...]

Starts N copies of PROGRAM on this host, with RANK, LOCAL_RANK, WORLD_SIZE,
LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT set. Unless they are set already,
OMP_NUM_THREADS shares the cores out and THP_MEM_ALLOC_ENABLE is 1.

Each line of output is labelled with its rank. LOCKSTEP_TERMINAL=1 tells the ranks
that it goes to a terminal. Piped input goes to rank 0. Signals are passed on.
When a rank fails, the others are stopped, and its exit code becomes the job's.
After SIGTERM, the job succeeds if every rank does.
)";

// Returns `port` if rank 0 will be able to listen there, or any such port for 0.
int free_port(int port) {
  const FileDescriptor probe(checked(socket(AF_INET, SOCK_STREAM, 0), "create a socket"));
  if (port != 0) {
    const int yes = 1;  // Connections that linger from the last run are no obstacle.
    setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  }
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(port);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const std::string action =
      port != 0 ? absl::StrCat("use --master_port=", port) : "find a free port on 127.0.0.1";
  checked(bind(probe.get(), generic, size), action);
  checked(getsockname(probe.get(), generic, &size), action);
  return ntohs(address.sin_port);
}

std::vector<EnvironmentChanges> rank_environments(int ranks, int port) {
  EnvironmentChanges shared = {
      {"WORLD_SIZE", absl::StrCat(ranks)}, {"LOCAL_WORLD_SIZE", absl::StrCat(ranks)},
      {"MASTER_ADDR", "127.0.0.1"},        {"MASTER_PORT", absl::StrCat(port)},
      {"LOCKSTEP_TERMINAL", std::nullopt},
  };
  if (isatty(STDOUT_FILENO) == 1) shared["LOCKSTEP_TERMINAL"] = "1";
  const auto set_default = [&](const char* name, int value) {
    const char* given = std::getenv(name);
    if (given == nullptr || *given == '\0') shared[name] = absl::StrCat(value);
  };
  set_default("OMP_NUM_THREADS", std::max(1, usable_cores() / ranks));
  // libtorch maps each large tensor afresh, and huge pages take far fewer faults to fill.
  set_default("THP_MEM_ALLOC_ENABLE", 1);

  std::vector<EnvironmentChanges> environments(ranks, shared);
  for (int rank = 0; rank < ranks; ++rank) {
    environments[rank]["RANK"] = environments[rank]["LOCAL_RANK"] = absl::StrCat(rank);
  }
  return environments;
}

}  // namespace

int run_command(Arguments arguments) {
  int ranks = 0;
  int port = 0;
  absl::Duration kill_after = absl::Seconds(30);
  Flags flags("run", kHelp);
  flags.add_integer("--nproc", "How many ranks to start", 1, kMostRanks, ranks);
  flags.add_integer("--master_port", "Where the ranks meet (default: 0, any free port)", 0, 65535,
                    port);
  flags.add_duration("--kill_after", "How long a rank has to stop when asked (default: 30s)",
                     kill_after);

  const std::optional<Arguments> command = flags.parse(arguments);
  if (!command) return 0;
  if (ranks == 0) throw flags.usage_error("--nproc=N must come before the program");
  if (command->empty()) throw flags.usage_error("there is no program to run");
  return launch(*command, rank_environments(ranks, free_port(port)), kill_after);
}

}  // namespace lockstep::internal::cli
