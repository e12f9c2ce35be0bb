#include <algorithm>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "lockstep/tools/cli/commands.h"
#include "lockstep/tools/cli/flags.h"
#include "lockstep/tools/cli/quoting.h"
#include "nlohmann/json.hpp"

namespace lockstep::internal::cli {
namespace {

using Json = nlohmann::ordered_json;
using Words = std::vector<std::string>;

constexpr const char* kHelp =
    R"(Usage: lockstep k8s --image=IMAGE --nodes=N --nproc=N --claim=NAME [FLAG...] -- PROGRAM [ARGUMENT...]

Prints a manifest for Kubeflow's operators, as JSON for `kubectl apply -f -`. The
image needs PROGRAM, and for a PyTorchJob `lockstep` on its PATH, or for an MPIJob
Open MPI and sshd. The repository's Dockerfile has all of these.
)";

// Pods are named NAME-worker-N, in at most 63 characters.
constexpr std::size_t kLongestName = 48;

// mpirun fails if it starts before the workers' names resolve.
constexpr int kSpareLaunches = 2;

struct Manifest {
  std::string kind = "pytorchjob";
  std::string name = "lockstep";
  std::string image;
  std::string claim;
  std::string mount = "/data";
  int nodes = 0;
  int nproc = 0;
  int gpus = -1;
  int max_restarts = 0;
  absl::Duration grace = absl::Minutes(5);
};

// The ranks make the file, on the volume. A secret in the manifest would be kept with it.
std::map<std::string, std::string> variables_of(const Manifest& manifest) {
  return {{"LOCKSTEP_JOB", manifest.name},
          {"LOCKSTEP_SECRET_FILE",
           absl::StrCat(manifest.mount, "/.lockstep/", manifest.name, ".secret")}};
}

// Kubernetes expands $(NAME) in commands and variables, and reads $$ as $.
std::string literal(const std::string& text) { return absl::StrReplaceAll(text, {{"$", "$$"}}); }

Json pod(const Manifest& manifest, const char* container_name, const Words& command, bool trains) {
  Json container = {{"name", container_name}, {"image", manifest.image}};
  for (const std::string& word : command) container["command"].push_back(literal(word));
  for (const auto& [name, value] : variables_of(manifest)) {
    container["env"].push_back({{"name", name}, {"value", literal(value)}});
  }
  Json volumes = Json::array();
  const auto mount = [&](const char* name, const std::string& path, const char* kind,
                         const Json& source) {
    container["volumeMounts"].push_back({{"name", name}, {"mountPath", path}});
    volumes.push_back({{"name", name}, {kind, source}});
  };
  if (trains && manifest.gpus > 0)
    container["resources"]["limits"]["nvidia.com/gpu"] = absl::StrCat(manifest.gpus);
  // A container's own has 64 MiB, which is too little for NCCL.
  if (trains) mount("shm", "/dev/shm", "emptyDir", {{"medium", "Memory"}});
  mount("data", manifest.mount, "persistentVolumeClaim", {{"claimName", manifest.claim}});
  container["workingDir"] = manifest.mount;
  return {{"spec",
           {{"terminationGracePeriodSeconds", absl::ToInt64Seconds(manifest.grace)},
            {"containers", Json::array({container})},
            {"volumes", volumes}}}};
}

Json replicas(int count, const char* restart_policy, const Json& pod_template) {
  return {{"replicas", count}, {"restartPolicy", restart_policy}, {"template", pod_template}};
}

Json pytorch_job(const Manifest& manifest, Arguments program) {
  Words command = {"lockstep",
                   "run",
                   absl::StrCat("--nnodes=", manifest.nodes),
                   absl::StrCat("--nproc=", manifest.nproc),
                   absl::StrCat("--max_restarts=", manifest.max_restarts),
                   absl::StrCat("--kill_after=", absl::FormatDuration(manifest.grace)),
                   absl::StrCat("--log_dir=logs/", manifest.name),
                   "--"};
  command.insert(command.end(), program.begin(), program.end());
  // The operator looks for a container of this name.
  const Json pod_template = pod(manifest, "pytorch", command, /*trains=*/true);
  const char* policy = manifest.max_restarts > 0 ? "OnFailure" : "Never";
  Json specs = {{"Master", replicas(1, policy, pod_template)}};
  if (manifest.nodes > 1) specs["Worker"] = replicas(manifest.nodes - 1, policy, pod_template);
  // The operator adds up all pods' restarts, and gives up once they reach the limit.
  const int limit = manifest.max_restarts > 0 ? (manifest.max_restarts * manifest.nodes) + 1 : 0;
  return {{"nprocPerNode", absl::StrCat(manifest.nproc)},
          {"runPolicy", {{"backoffLimit", limit}}},
          {"pytorchReplicaSpecs", specs}};
}

Json mpi_job(const Manifest& manifest, Arguments program) {
  Words command = {
      "mpirun",    "--allow-run-as-root",
      "--bind-to", "none",
      "-np",       absl::StrCat(manifest.nodes * manifest.nproc),
      "-x",        absl::StrCat("MASTER_ADDR=", manifest.name, "-worker-0.", manifest.name)};
  // sshd does not pass its pod's variables on.
  for (const auto& [name, value] : variables_of(manifest)) {
    command.insert(command.end(), {"-x", name});
  }
  // Given as words of their own, mpirun would act on ":" and on its own options among them.
  command.insert(command.end(), {"sh", "-c", "exec " + shell_words(program)});
  return {
      {"slotsPerWorker", manifest.nproc},
      {"launcherCreationPolicy", "WaitForWorkersReady"},
      {"runPolicy",
       {{"cleanPodPolicy", "Running"}, {"backoffLimit", manifest.max_restarts + kSpareLaunches}}},
      {"mpiReplicaSpecs",
       {{"Launcher",
         replicas(1, "OnFailure", pod(manifest, "launcher", command, /*trains=*/false))},
        {"Worker",
         replicas(manifest.nodes, "Never",
                  pod(manifest, "worker", {"/usr/sbin/sshd", "-De"}, /*trains=*/true))}}}};
}

bool is_valid_name(const std::string& name) {
  const auto is_allowed = [](char c) {
    return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-';
  };
  return name.size() <= kLongestName && absl::ascii_islower(name.front()) && name.back() != '-' &&
         std::ranges::all_of(name, is_allowed);
}

}  // namespace

int k8s_command(Arguments arguments) {
  constexpr int kMost = 1024;
  Manifest manifest;
  Flags flags("k8s", kHelp);
  flags.add_choice("--kind", {"pytorchjob", "mpijob"}, "The first is the default", manifest.kind);
  flags.add_text("--name", "NAME", "The job's name", manifest.name);
  flags.add_text("--image", "IMAGE", "The container image", manifest.image);
  flags.add_integer("--nodes", "How many pods train", 1, kMost, manifest.nodes);
  flags.add_integer("--nproc", "Ranks in each", 1, kMost, manifest.nproc);
  flags.add_integer("--gpus", "GPUs for each (default: one per rank)", 0, kMost, manifest.gpus);
  flags.add_text("--claim", "NAME", "A volume claim that all pods share, for data and checkpoints",
                 manifest.claim);
  flags.add_text("--mount", "FOLDER", "Where it goes, and the ranks run (default: /data)",
                 manifest.mount);
  flags.add_integer("--max_restarts", "How often to start again after a failure", 0, 1 << 20,
                    manifest.max_restarts);
  flags.add_duration("--grace", "How long a pod has to save after SIGTERM (default: 5m)",
                     manifest.grace);

  const std::optional<Arguments> program = flags.parse(arguments);
  if (!program) return 0;
  if (manifest.image.empty() || manifest.nodes == 0 || manifest.nproc == 0) {
    throw flags.usage_error("--image, --nodes and --nproc must come before the program");
  }
  if (program->empty()) throw flags.usage_error("there is no program to run");
  if (!is_valid_name(manifest.name)) {
    throw flags.usage_error(
        absl::StrCat("--name must be up to ", kLongestName,
                     " small letters, digits and inner hyphens, and start with a letter"));
  }
  if (manifest.claim.empty()) {
    throw flags.usage_error(
        "--claim must name a volume claim that the pods share: what is saved in a pod is lost with "
        "it");
  }
  if (!manifest.mount.starts_with('/')) throw flags.usage_error("--mount must be an absolute path");
  if (manifest.gpus < 0) manifest.gpus = manifest.nproc;
  const bool is_mpi = manifest.kind == "mpijob";
  const Json whole = {
      {"apiVersion", is_mpi ? "kubeflow.org/v2beta1" : "kubeflow.org/v1"},
      {"kind", is_mpi ? "MPIJob" : "PyTorchJob"},
      {"metadata", {{"name", manifest.name}}},
      {"spec", is_mpi ? mpi_job(manifest, *program) : pytorch_job(manifest, *program)}};
  try {
    std::cout << whole.dump(2, ' ', /*ensure_ascii=*/true) << '\n';
  } catch (const Json::type_error& error) {
    throw CommandError(absl::StrCat("a manifest can hold only UTF-8: ", error.what()));
  }
  return 0;
}

}  // namespace lockstep::internal::cli
