// `lockstep run` as a user meets it, with shell scripts for ranks.
#include <arpa/inet.h>
#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lockstep/tests/cli/shell.h"
#include "lockstep/tools/cli/cores.h"
#include "lockstep/tools/cli/posix.h"

namespace lockstep::internal::cli {
namespace {

using test::run_shell;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

std::vector<std::string> lines(const std::string& text) {
  return absl::StrSplit(text, '\n', absl::SkipEmpty());
}

void expect_refusal(const std::string& script, int exit_code, const std::string& message) {
  const auto result = run_shell(script);
  EXPECT_EQ(result.exit_code, exit_code) << script;
  EXPECT_THAT(lines(result.err), ElementsAre(HasSubstr(message))) << script;
  EXPECT_EQ(result.out, "") << script;
}

TEST(UsageTest, HelpListsCommandsAndFlags) {
  const auto result = run_shell("lockstep --help && lockstep run --help");
  EXPECT_EQ(result.exit_code, 0);
  EXPECT_THAT(result.out, testing::AllOf(HasSubstr("  run "), HasSubstr("--master_port=N")));
}

TEST(UsageTest, BadArgumentsGetOneLine) {
  expect_refusal("lockstep walk", 2, "unknown command 'walk'");
  expect_refusal("lockstep run -- true", 2, "--nproc=N must come before the program");
  expect_refusal("lockstep run --nproc=2 --", 2, "no program to run");
  expect_refusal("lockstep run --nprocs=2 -- true", 2, "unknown flag --nprocs");
  expect_refusal("lockstep run --nproc=2 --master_port=65536 true", 2, "to 65535, not '65536'");
  expect_refusal("lockstep run --nproc=2 --kill_after=5 true", 2, "--kill_after needs a time");
  for (const char* value : {"", "=", "=0", "=-1", "=two", "=1.5", "=99999999999"}) {
    expect_refusal(absl::StrCat("lockstep run --nproc", value, " -- true"), 2,
                   "--nproc needs a whole number from 1");
  }
}

TEST(UsageTest, AProgramThatCannotRunGetsOneLine) {
  expect_refusal("lockstep run --nproc=3 ./absent", 127, "cannot run './absent': No such file");
  expect_refusal("touch train; PATH=$REPO/tools/cli lockstep run --nproc=3 train", 127,
                 "did you mean ./train?");
  expect_refusal("touch train; lockstep run --nproc=3 ./train", 126, "not an executable file");
  expect_refusal("echo '#!/absent' >train; chmod +x train; lockstep run --nproc=3 ./train", 127,
                 "its interpreter is missing");
}

TEST(UsageTest, AChosenPortIsRefusedOnlyWhileInUse) {
  FileDescriptor listener(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(listener.get(), generic, size), 0);
  ASSERT_EQ(listen(listener.get(), 1), 0);
  ASSERT_EQ(getsockname(listener.get(), generic, &size), 0);
  const std::string port = absl::StrCat(ntohs(address.sin_port));
  const std::string script =
      "lockstep run --nproc=1 --master_port " + port + " printenv MASTER_PORT";

  expect_refusal(script, 1, "--master_port=" + port + ": Address already in use");
  listener.close();
  EXPECT_EQ(run_shell(script).out, "[rank 0] " + port + "\n");
}

TEST(EnvironmentTest, RanksLearnTheirPlace) {
  const auto result = run_shell(R"(
    RANK=7 MASTER_PORT=0 LOCKSTEP_TERMINAL=1 lockstep run --nproc=2 -- bash -c '
      echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR ${LOCKSTEP_TERMINAL-piped}
      echo $MASTER_PORT >port$RANK' &&
    cmp port0 port1 && (($(cat port0) > 0)))");
  EXPECT_EQ(result.exit_code, 0);
  EXPECT_THAT(lines(result.out), UnorderedElementsAre("[rank 0] 0 0 2 2 127.0.0.1 piped",
                                                      "[rank 1] 1 1 2 2 127.0.0.1 piped"));
}

TEST(EnvironmentTest, EachLaunchHasItsOwnSecretUnlessTheUserHasChosen) {
  const auto result = run_shell(R"(
    secrets() { lockstep run --nproc=2 printenv LOCKSTEP_SECRET | cut -d' ' -f3 | uniq; }
    secrets; secrets; LOCKSTEP_SECRET=mine secrets
    HOME=/home/a lockstep run --nproc=1 --nnodes=2 --node_rank=0 --master_addr=a \
      printenv LOCKSTEP_SECRET_FILE)");
  const std::vector<std::string> found = lines(result.out);
  ASSERT_THAT(found, ElementsAre(testing::SizeIs(32), testing::SizeIs(32), "mine",
                                 "[rank 0] /home/a/.config/lockstep/secret"));
  EXPECT_NE(found[0], found[1]);
}

TEST(EnvironmentTest, CoresAreSharedUnlessTheUserHasChosen) {
  const auto result = run_shell(R"(
    unset OMP_NUM_THREADS THP_MEM_ALLOC_ENABLE
    report='((RANK > 0)) || echo $OMP_NUM_THREADS $THP_MEM_ALLOC_ENABLE'
    for n in 1 3; do lockstep run --nproc=$n bash -c "$report"; done
    core=$(awk '/^Cpus_allowed_list/ { print $2 + 0 }' /proc/self/status)
    taskset -c $core lockstep run --nproc=1 bash -c "$report"
    OMP_NUM_THREADS=5 THP_MEM_ALLOC_ENABLE=0 lockstep run --nproc=2 bash -c "$report")");
  EXPECT_THAT(lines(result.out),
              ElementsAre(absl::StrCat("[rank 0] ", usable_cores(), " 1"),
                          absl::StrCat("[rank 0] ", std::max(1, usable_cores() / 3), " 1"),
                          "[rank 0] 1 1", "[rank 0] 5 0"));
}

TEST(EnvironmentTest, RanksAreToldOfATerminal) {
  const FileDescriptor terminal(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  if (terminal.get() == -1) GTEST_SKIP() << "no pseudo-terminals here";
  ASSERT_EQ(unlockpt(terminal.get()), 0);
  const auto result =
      run_shell(absl::StrCat("lockstep run --nproc=1 bash -c 'cat; echo $LOCKSTEP_TERMINAL >&2' <>",
                             ptsname(terminal.get()), " >&0"));
  EXPECT_EQ(result.err, "[rank 0] 1\n");
}

TEST(EnvironmentTest, ArgumentsAndInputArriveUntouched) {
  const auto result = run_shell(R"(
    lockstep run --nproc=1 printf '<%s>' --nproc=9 -- '' 'a $b'
    echo input | lockstep run --nproc=3 cat)");
  EXPECT_EQ(result.out, "[rank 0] <--nproc=9><--><><a $b>\n[rank 0] input\n");
}

TEST(OutputTest, StreamsStayApartAndLinesWhole) {
  const auto result = run_shell(R"(
    lockstep run --nproc=2 bash -c '
      printf "first half, "; touch $RANK; await cat 0 1; echo second half; printf oops >&2')");
  EXPECT_THAT(lines(result.out), UnorderedElementsAre("[rank 0] first half, second half",
                                                      "[rank 1] first half, second half"));
  EXPECT_THAT(lines(result.err), UnorderedElementsAre("[rank 0] oops", "[rank 1] oops"));
}

TEST(OutputTest, NothingIsLostOrMixedUnderLoad) {
  const auto result = run_shell(R"(
    print='seq 50000; head -c 300000 /dev/zero | tr "\0" x; echo'
    lockstep run --nproc=4 bash -c "$print" >log
    for rank in 0 1 2 3; do
      sed -n "s/^\[rank $rank\] //p" log | cmp - <(bash -c "$print") || exit
    done)");
  EXPECT_EQ(result.exit_code, 0) << result.out << result.err;
}

TEST(OutputTest, ProgressShowsWhileTheRankRunsAndErrorsGetTheirOwnLine) {
  const auto result = run_shell(R"(
    lockstep run --nproc=1 bash -c '
      printf "\r10%%"; await grep -q 10% log; echo oops >&2; await grep -q oops log' >log 2>&1
    cat log)");
  EXPECT_EQ(result.out, "[rank 0] 10%\n[rank 0] oops\n");
}

TEST(OutputTest, AClosedOutputDoesNotEndTheJob) {
  const auto result = run_shell(R"(
    set -o pipefail
    job='seq 200000 && echo finished >&2'
    lockstep run --nproc=1 bash -c "$job" | head -n 1 &&
      lockstep run --nproc=1 bash -c "$job" >&- <&-)");
  EXPECT_EQ(result.exit_code, 0);
  EXPECT_EQ(result.out, "[rank 0] 1\n");
  EXPECT_EQ(result.err, "[rank 0] finished\n[rank 0] finished\n");
}

TEST(OutputTest, AStalledReaderDoesNotHoldUpASignal) {
  const auto result = run_shell(R"(
    mkfifo stalled; exec 3<>stalled
    lockstep run --nproc=1 bash -c 'echo $$ >pid; seq 12000; touch full; exec yes' >stalled &
    await test -e full; kill $!; wait $!; echo $?; gone pid)");
  EXPECT_EQ(result.out, "143\n");
  EXPECT_EQ(result.exit_code, 0);
}

TEST(FailureTest, TheFirstRankToFailIsNamedAndOthersMayReport) {
  const auto result = run_shell(R"(
    lockstep run --nproc=3 bash -c '
      if ((RANK == 2)); then echo $$ >new; mv new pid; exit 3; fi
      await test -e pid; await test ! -e /proc/$(cat pid); echo lost a peer >&2; exit 1')");
  EXPECT_EQ(result.exit_code, 3);
  EXPECT_THAT(lines(result.err),
              ElementsAre(HasSubstr("lost a peer"), HasSubstr("lost a peer"),
                          "lockstep: rank 2 failed first: it exited with code 3; "
                          "ranks 0, 1 then exited with code 1"));
}

TEST(FailureTest, SurvivorsAreAskedToStopAndThenKilled) {
  const auto result = run_shell(R"(
    lockstep run --nproc=3 --kill_after=3s bash -c '
      case $RANK in
        0) trap "echo asked; exit" TERM; sleep 100 & touch 0; wait ;;
        1) await cat 0 2; kill -KILL $$ ;;
        2) trap "" TERM; touch 2; sleep 100 ;;
      esac')");
  EXPECT_EQ(result.exit_code, 137);
  EXPECT_EQ(result.out, "[rank 0] asked\n");
  EXPECT_EQ(result.err,
            "lockstep: rank 1 failed first: it died of SIGKILL; rank 2 had to be killed\n");
}

TEST(FailureTest, ARankThatFinishesEarlyIsNoFailure) {
  const auto result = run_shell(R"(
    lockstep run --nproc=2 bash -c '((RANK == 0)) || { sleep 3; echo late; }')");
  EXPECT_EQ(result.exit_code, 0);
  EXPECT_EQ(result.out + result.err, "[rank 1] late\n");
}

TEST(SignalTest, SignalsReachEveryRankEvenOutsideTheGroup) {
  const auto result = run_shell(R"(
    cat >rank <<'END'
      trap 'touch usr$RANK' USR1
      trap 'echo interrupted; exit 0' INT
      touch $RANK
      for ((;;)); do read -rt 0.05 <>never; done
END
    mkfifo never
    lockstep run --nproc=2 bash -c '((RANK == 0)) || exec setsid bash rank; exec bash rank' &
    await cat 0 1; kill -USR1 $!; await cat usr0 usr1; kill -INT $!; wait $!)");
  EXPECT_EQ(result.exit_code, 130);
  EXPECT_THAT(lines(result.out),
              UnorderedElementsAre("[rank 0] interrupted", "[rank 1] interrupted"));
  EXPECT_EQ(result.err, "lockstep: stopped by SIGINT\n");
}

TEST(SignalTest, ASecondInterruptKills) {
  const auto result = run_shell(R"(
    lockstep run --nproc=1 --kill_after=1h bash -c '
      trap "touch refused" INT; touch ready; mkfifo never
      for ((;;)); do read -rt 0.05 <>never; done' &
    await cat ready; kill -INT $!; await cat refused; kill -INT $!; wait $!)");
  EXPECT_EQ(result.err, "lockstep: stopped by SIGINT; rank 0 had to be killed\n");
}

TEST(SignalTest, ARankIsSparedForAsLongAsItMakesProgress) {
  const auto result = run_shell(R"(
    lockstep run --nproc=1 --kill_after=1s bash -c '
      trap "" TERM; touch ready; await cat sent
      for _ in {1..15}; do touch $LOCKSTEP_PROGRESS_FILE; sleep 0.2; done
      echo saved; sleep 100' &
    await cat ready; kill $!; touch sent; wait $!)");
  EXPECT_EQ(result.out, "[rank 0] saved\n");
  EXPECT_EQ(result.err, "lockstep: stopped by SIGTERM; rank 0 had to be killed\n");
}

TEST(SignalTest, WritingToStorageIsProgress) {
  const auto result = run_shell(R"(
    head -c 1M /dev/zero >probe; grep -q '^write_bytes: [1-9]' /proc/$$/io || exit 77
    lockstep run --nproc=1 --kill_after=1s bash -c '
      trap "" TERM; touch ready; await cat sent
      for _ in {1..15}; do head -c 1M /dev/zero >>model; sleep 0.2; done' &
    await cat ready; kill $!; touch sent; wait $!)");
  if (result.exit_code == 77) GTEST_SKIP() << "this file system does not count writes";
  EXPECT_EQ(result.exit_code, 143);
  EXPECT_EQ(result.err, "lockstep: stopped by SIGTERM\n");
}

TEST(SignalTest, SuspendingTheLauncherSuspendsTheRanks) {
  const auto result = run_shell(R"(
    lockstep run --nproc=1 bash -c 'echo $$ >pid; exec sleep 100' &
    in_state() { grep -q "^State:.$1" /proc/$2/status; }
    await test -s pid
    kill -TSTP $!; await in_state T $!; await in_state T $(cat pid)
    kill -CONT $!; await in_state S $(cat pid)
    kill $!; wait $!)");
  EXPECT_EQ(result.exit_code, 143);
}

TEST(SignalTest, NohupIsRespected) {
  const auto result = run_shell(R"(
    nohup lockstep run --nproc=1 bash -c 'touch ready; await cat sent' &
    await cat ready; kill -HUP $!; touch sent; wait $!)");
  EXPECT_EQ(result.exit_code, 0);
}

TEST(CleanupTest, DescendantsEndWithTheJobEvenInAnotherSession) {
  const auto result = run_shell(R"(
    lockstep run --nproc=2 bash -c '
      sleep 100 & echo $! >child$RANK
      setsid bash -c "sleep 100 & echo \$! >daemon$RANK; wait" &
      await test -s daemon$RANK' &&
    gone child0 child1 daemon0 daemon1)");
  EXPECT_EQ(result.exit_code, 0);
}

TEST(CleanupTest, NothingSurvivesAKillOfTheLauncher) {
  const auto result = run_shell(R"(
    lockstep run --nproc=2 bash -c 'trap "" TERM; sleep 100 & echo $$ $! >pids$RANK; wait' &
    await test -s pids0 -a -s pids1
    kill -KILL $!; await gone pids0 pids1)");
  EXPECT_EQ(result.exit_code, 0);
}

TEST(CleanupTest, AChildInheritedFromTheShellIsSpared) {
  const auto result = run_shell(R"(
    (exec > >(tac >log); exec lockstep run --nproc=1 echo hello)
    await test -s log; cat log)");
  EXPECT_EQ(result.out, "[rank 0] hello\n");
}

TEST(LargerJobTest, ItsNodesAreAdoptedOrItIsRefused) {
  const std::string run = R"( lockstep run --nproc=1 sh -c 'echo $RANK $WORLD_SIZE')";
  for (const char* job :
       {"PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=a",
        "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_NODEID=1 SLURM_STEP_NODELIST=a,b"}) {
    EXPECT_EQ(run_shell(absl::StrCat("LOCKSTEP_SECRET=s ", job, run)).out, "[rank 1] 1 2\n");
  }
  expect_refusal("OMPI_COMM_WORLD_SIZE=2" + run, 2, "give --nnodes");
  EXPECT_EQ(
      run_shell("PET_NNODES=2 lockstep run --nnodes=1 --nproc=1 printenv LOCKSTEP_INDEPENDENT").out,
      "[rank 0] 1\n");
}

TEST(LargerJobTest, TorchrunsVariablesAreNotPassedOn) {
  EXPECT_EQ(
      run_shell("TORCHELASTIC_USE_AGENT_STORE=True lockstep run --nproc=1 env | grep TORCHELASTIC")
          .out,
      "");
}

TEST(LogTest, AFullDiskIsWarnedOfOnceAndTheJobGoesOn) {
  const auto result = run_shell(R"(
    mkdir logs; ln -s /dev/full logs/rank-0.log
    lockstep run --nproc=1 --log_dir=logs echo trained)");
  EXPECT_EQ(result.exit_code, 0);
  EXPECT_EQ(result.out, "[rank 0] trained\n");
  EXPECT_THAT(lines(result.err),
              ElementsAre(HasSubstr("cannot write 'logs/rank-0.log': No space left")));
}

TEST(SignalTest, AJobThatWasStoppedElsewhereIsNotRestarted) {
  expect_refusal("lockstep run --nproc=2 --max_restarts=1 sh -c 'exit 143'", 143,
                 "stopped by SIGTERM");
}

}  // namespace
}  // namespace lockstep::internal::cli
