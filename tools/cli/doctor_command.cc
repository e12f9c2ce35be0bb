#include <ATen/ops/empty.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/collectives/launch/placement.h"
#include "lockstep/collectives/world.h"
#include "lockstep/tools/cli/commands.h"
#include "lockstep/tools/cli/flags.h"
#include "lockstep/tools/cli/host_checks.h"

namespace lockstep::internal::cli {
namespace {

constexpr const char* kHelp = R"(Usage: lockstep doctor [FLAG...]

Says what this host offers, and how to mend what would harm a run. Started as a
job's program, as in `lockstep run --nproc=8 -- lockstep doctor` or under srun,
it also connects the ranks and times them. It fails only if a run could not start.
)";

constexpr int kBarriers = 100;
constexpr int kReduces = 3;

void print(const Check& check) {
  const char* verdict = check.is_fatal ? "FAIL" : "WARN";
  std::cout << absl::StrFormat("%-4s  %-20s %s\n", check.fix.empty() ? "ok" : verdict,
                               check.subject, check.found);
  if (!check.fix.empty()) std::cout << absl::StrFormat("%27sFix: %s\n", "", check.fix);
  std::cout.flush();
}

double mean_seconds(int repeats, absl::FunctionRef<void()> work) {
  work();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
}

std::vector<Check> check_world(absl::Duration timeout, int size_mib) {
  const World world = init(InitOptions().timeout(absl::ToChronoMilliseconds(timeout)));
  const double barrier = mean_seconds(kBarriers, [&] { world.barrier(); });
  const at::Tensor values =
      at::empty({std::int64_t{size_mib} << 18}, at::dtype(at::kFloat).device(world.device()))
          .zero_();
  const double reduce = mean_seconds(kReduces, [&] {
    world.all_reduce(values);
    values[0].item();  // Waits for a GPU.
  });
  world.all_reduce(values.fill_(world.rank() % 2));
  if (!values.eq(world.size() / 2).all().item<bool>()) throw Error("an all-reduce gave wrong sums");
  // What each rank sends, and receives, in a ring. nccl-tests calls it the bus bandwidth.
  const double bytes = 2 * static_cast<double>(values.nbytes()) * (world.size() - 1) / world.size();
  return {
      {"Connectivity", absl::StrFormat("%d ranks on %s; a barrier takes %.0f µs", world.size(),
                                       c10::DeviceTypeName(world.device().type()), barrier * 1e6)},
      {"Bandwidth", absl::StrFormat("%.2f GB/s per rank, in an all-reduce of %d MiB",
                                    bytes / reduce / 1e9, size_mib)}};
}

}  // namespace

int doctor_command(Arguments arguments) {
  absl::Duration timeout = absl::Minutes(2);
  int size_mib = 64;
  Flags flags("doctor", kHelp);
  flags.add_duration("--timeout", "How long to wait for other ranks (default: 2m)", timeout);
  flags.add_integer("--size_mib", "The all-reduce's size (default: 64)", 1, 1 << 14, size_mib);
  const std::optional<Arguments> rest = flags.parse(arguments);
  if (!rest) return 0;
  if (!rest->empty()) throw flags.usage_error("it takes only flags");

  const std::vector<Check> checks = check_host();
  const bool is_hopeless = std::ranges::any_of(checks, &Check::is_fatal);
  const Placement placement = is_hopeless ? Placement() : placement_from_environment();
  // Rank 0 tells all, and each other host what is wrong with it.
  for (const Check& check : checks) {
    if (placement.rank == 0 || (placement.local_rank <= 0 && !check.fix.empty())) print(check);
  }
  if (is_hopeless) return 1;
  if (placement.size == 1) return 0;
  try {
    for (const Check& check : check_world(timeout, size_mib)) {
      if (placement.rank == 0) print(check);
    }
    return 0;
  } catch (const c10::Error& error) {
    print({"Connectivity", error.what_without_backtrace(),
           "check that all ranks started, that no firewall lies between the hosts, and "
           "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME",
           true});
    return 1;
  }
}

}  // namespace lockstep::internal::cli
