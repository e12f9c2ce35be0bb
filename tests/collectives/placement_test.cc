#include "lockstep/collectives/launch/placement.h"

#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "lockstep/collectives/launch/slurm.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

using internal::Placement;
using Variables = std::map<std::string, std::string>;

Variables operator+(Variables a, const Variables& b) {
  for (const auto& [name, value] : b) a[name] = value;
  return a;
}

Placement with(const Variables& variables) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  const auto unset = [&](void*) {
    for (const auto& [name, value] : variables) unsetenv(name.c_str());
  };
  const std::shared_ptr<void> afterwards(nullptr, unset);
  return internal::placement_from_environment();
}

const Variables kBatchScript = {
    {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}, {"SLURM_JOB_ID", "7"}};
const Variables kSrun = kBatchScript + Variables{{"SLURM_PROCID", "3"},
                                                 {"SLURM_LOCALID", "1"},
                                                 {"SLURM_STEP_ID", "2"},
                                                 {"SLURM_STEP_NUM_TASKS", "4"},
                                                 {"SLURM_STEP_NODELIST", "127.0.0.[5-6]"}};
const Variables kMpirun = {{"OMPI_COMM_WORLD_RANK", "5"},
                           {"OMPI_COMM_WORLD_SIZE", "8"},
                           {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                           {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"},
                           {"PMIX_NAMESPACE", "99"}};

TEST(Placement, SlurmsNodeListsAreCompressed) {
  for (const auto& [list, first] : Variables{{"a", "a"},
                                             {"a,b[1-2]", "a"},
                                             {"gnode[10,20]", "gnode10"},
                                             {"gpu-[008-011],c", "gpu-008"},
                                             {"r[2-3]n[07,9].ib", "r2n07.ib"},
                                             {"n[5]", "n5"}}) {
    EXPECT_EQ(internal::first_slurm_node(list), first);
  }
  for (const char* list : {"", "a[1-2", ",a", "a;id", "-o"}) {
    EXPECT_THAT([&] { internal::first_slurm_node(list); }, throws("no list of Slurm nodes"));
  }
}

TEST(Placement, TheInnermostLauncherCounts) {
  EXPECT_EQ(with(kBatchScript).size, 1);
  EXPECT_EQ(with(kSrun + Variables{{"SLURM_PTY_PORT", "1"}}).size,
            isatty(0) + isatty(1) + isatty(2) > 0 ? 1 : 4);
  const Placement srun = with(kSrun + Variables{{"WORLD_SIZE", "4"}});
  EXPECT_EQ(std::tie(srun.rank, srun.size, srun.local_rank, srun.master_address),
            std::tuple(3, 4, 1, "127.0.0.5"));
  EXPECT_NE(srun.job, with(kSrun + Variables{{"SLURM_STEP_ID", "3"}}).job);
  EXPECT_EQ(with(kSrun + Variables{{"RANK", "9"}, {"WORLD_SIZE", "16"}}).rank, 9);
  const Placement mpirun =
      with(kSrun + kMpirun + Variables{{"SLURM_JOB_NODELIST", "127.0.0.[4-6]"}});
  EXPECT_EQ(std::tie(mpirun.rank, mpirun.size, mpirun.master_address),
            std::tuple(5, 8, "127.0.0.4"));
}

TEST(Placement, WhatCannotWorkSaysWhatWould) {
  EXPECT_THAT([] { with(kMpirun); }, throws("-x MASTER_ADDR=HOST"));
  EXPECT_THAT(
      [] {
        with(
            {{"RANK", "1"}, {"WORLD_SIZE", "8"}, {"PET_NNODES", "2"}, {"PET_NPROC_PER_NODE", "4"}});
      },
      throws("lockstep run --nproc=4"));
}

TEST(Placement, AnMpiJobsMasterIsItsFirstWorker) {
  const Outcome outcome = launch({1}, [](int /*rank*/) {
    const std::string name = "my-job-worker-1";
    if (unshare(CLONE_NEWUTS) != 0 || sethostname(name.data(), name.size()) != 0) _exit(77);
    for (const char* variable : {"RANK", "WORLD_SIZE", "MASTER_ADDR"}) unsetenv(variable);
    EXPECT_EQ(with(kMpirun + Variables{{"OMPI_MCA_orte_default_hostfile", "/etc/mpi/hostfile"}})
                  .master_address,
              "my-job-worker-0.my-job");
  })[0];
  if (outcome.exit_code == 77) GTEST_SKIP() << "this process cannot have a host name of its own";
  expect_success({outcome});
}

TEST(Placement, AJobIsNamedByItsLauncher) {
  const Variables node = {
      {"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a"}, {"MASTER_PORT", "29500"}};
  EXPECT_EQ(with(node).job, "");
  EXPECT_EQ(with(kSrun + node).job, "Slurm job 7");
  EXPECT_EQ(with(kSrun + Variables{{"MASTER_PORT", "29500"}}).job, "Slurm step 7.2");
  EXPECT_EQ(with(node + Variables{{"TORCHELASTIC_RUN_ID", "x"}}).job, "torchrun x");
  EXPECT_EQ(with(kSrun + node + Variables{{"LOCKSTEP_JOB", "mine"}}).job, "mine");
}

}  // namespace
}  // namespace lockstep::testing
