#include "lockstep/collectives/launch/placement.h"

#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "lockstep/collectives/device_choice.h"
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
      {"RANK", "1"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "a"}, {"MASTER_PORT", "29500"}};
  EXPECT_EQ(with(node).job, "");
  EXPECT_EQ(with(kSrun + node).job, "Slurm job 7");
  EXPECT_EQ(with(kSrun + Variables{{"MASTER_PORT", "29500"}}).job, "Slurm step 7.2");
  EXPECT_EQ(with(node + Variables{{"TORCHELASTIC_RUN_ID", "x"}}).job, "torchrun x");
  EXPECT_EQ(with(kSrun + node + Variables{{"LOCKSTEP_JOB", "mine"}}).job, "mine");
}

TEST(Placement, MpichsAndKubeflowsVariablesGiveOneWorld) {
  const Variables mpich = {{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}};
  const Placement hydra = with(mpich + Variables{{"MASTER_ADDR", "a"}, {"MASTER_PORT", "7"}});
  EXPECT_EQ(std::tie(hydra.rank, hydra.size), std::tuple(1, 2));
  EXPECT_THAT([&] { with(mpich); }, throws("set MASTER_ADDR"));
  EXPECT_EQ(with(kSrun + Variables{{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}}).launcher, "Slurm");
  const Placement pod = with({{"PET_NNODES", "2"},
                              {"PET_NODE_RANK", "1"},
                              {"PET_MASTER_ADDR", "a"},
                              {"PET_MASTER_PORT", "7"}});
  EXPECT_EQ(std::tie(pod.rank, pod.size, pod.master_address, pod.master_port),
            std::tuple(1, 2, "a", 7));
}

TEST(Placement, NoSignOfALargerJobIsIgnored) {
  const Variables alone = {{"RANK", "0"}, {"WORLD_SIZE", "1"}};
  const Variables standalone = {
      {"RANK", "0"},        {"WORLD_SIZE", "8"},  {"LOCAL_WORLD_SIZE", "8"},
      {"MASTER_ADDR", "a"}, {"MASTER_PORT", "7"}, {"TORCHELASTIC_RESTART_COUNT", "0"}};
  for (const Variables& each :
       {Variables{{"PET_NNODES", "1:4"}}, Variables{{"PMIX_RANK", "1"}},
        Variables{{"FLUX_JOB_SIZE", "2"}}, kMpirun + alone, kSrun + alone, kSrun + standalone}) {
    EXPECT_THAT([&] { with(each); }, throws("says that this is one task of several"));
    EXPECT_EQ(with(each + Variables{{"LOCKSTEP_INDEPENDENT", "1"}}).rank, 0);
  }
  const Variables restarted = {{"TORCHELASTIC_RESTART_COUNT", "1"},
                               {"TORCHELASTIC_RUN_ID", "elastic"}};
  EXPECT_EQ(with(kSrun + standalone + restarted).size, 8);
  EXPECT_THAT(
      [] { with({{"PET_NNODES", "1"}, {"PET_NODE_RANK", "0"}, {"PET_NPROC_PER_NODE", "4"}}); },
      throws("lockstep run --nproc=4"));
}

TEST(Placement, OnlyTorchrunHasAStoreAtTheMastersPort) {
  const Variables inherited = {{"TORCHELASTIC_USE_AGENT_STORE", "True"}, {"MASTER_PORT", "7"}};
  EXPECT_EQ(with(kSrun + inherited).master_port, 7);
}

TEST(Placement, UnderSrunARankMaySeeOnlyItsOwnGpu) {
  EXPECT_EQ(internal::choose_device({}, with(kSrun), {1}).device, c10::Device(c10::kCUDA, 0));
  EXPECT_EQ(internal::choose_device({}, with(kSrun), {2}).device, c10::Device(c10::kCUDA, 1));
}

}  // namespace
}  // namespace lockstep::testing
