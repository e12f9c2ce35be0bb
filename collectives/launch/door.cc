#include "lockstep/collectives/launch/door.h"

#include <c10/util/hash.h>
#include <sys/eventfd.h>

#include <cstdio>
#include <utility>

#include <algorithm>
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/launch/secret.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

using std::chrono::milliseconds;

// Starts each side's first message.
constexpr std::string_view kProtocol = "lockstep door 1\n";
// A door answers at once, unless rank 0 is paused. A guessed port is tried again after this long.
constexpr milliseconds kGuessTime{1000};
// TCP itself would retry less and less often.
constexpr milliseconds kConnectTime{10000};
constexpr milliseconds kPauseAfterFailure{20};
constexpr std::size_t kMostRefusalsKept = 8;

// `speaker` keeps one side's proof from serving as the other's. The outer hash keeps a proof from
// being extended.
std::string proof(const Membership& membership, std::string_view speaker,
                  const std::string& greeting, const std::string& challenge) {
  const std::string inner =
      c10::sha1(encode(membership.secret, speaker, greeting, challenge)).str();
  return c10::sha1(encode(membership.secret, inner)).str();
}

std::string name_of(const std::string& job) {
  return job.empty() ? "a job with no name" : absl::StrCat("'", absl::CHexEscape(job), "'");
}

struct Introduction {
  std::string job;
  int size = 0;
  int rank = 0;
  std::string challenge;
  std::string proof;
};

// Empty if there is none.
std::string objection(const Introduction& visitor, const std::string& greeting,
                      const Membership& ours) {
  if (visitor.job != ours.job) {
    return absl::StrCat("rank 0 belongs to ", name_of(ours.job), ", but rank ", visitor.rank,
                        " to ", name_of(visitor.job),
                        ". Give each job a port of its own, or if they are one, one LOCKSTEP_JOB");
  }
  if (visitor.proof != proof(ours, "rank", greeting, visitor.challenge)) {
    return absl::StrCat("rank ", visitor.rank,
                        " has another secret than rank 0. Give all hosts of ", "a job one ",
                        kSecretVariable, ", or a copy of ~/.config/lockstep/secret");
  }
  if (visitor.size != ours.size) {
    return absl::StrCat("WORLD_SIZE is ", ours.size, " on rank 0 but ", visitor.size, " on rank ",
                        visitor.rank);
  }
  return "";
}

}  // namespace

Door::Door(Listener listener, Membership membership, std::function<void(Socket)> admit)
    : membership_(std::move(membership)),
      admit_(std::move(admit)),
      closing_(eventfd(0, EFD_CLOEXEC)) {
  if (closing_.get() < 0) throw Error("cannot start to listen: too many files are open");
  const auto greet = [this] {
    return absl::StrCat(kProtocol, encode(membership_.job, random_token()));
  };
  thread_ = std::thread(&Door::attend, this, Lobby(std::move(listener), greet));
}

void Door::close() {
  if (!thread_.joinable()) return;
  eventfd_write(closing_.get(), 1);
  thread_.join();
}

std::string Door::refusals() const {
  const MutexLock lock(mutex_);
  return refusals_.empty() ? "" : ". Turned away: " + absl::StrJoin(refusals_, "; ");
}

void Door::attend(Lobby lobby) {
  while (true) {
    try {
      std::optional<Lobby::Visitor> visitor = lobby.next(Deadline::max(), closing_.get());
      if (!visitor) return;
      examine(std::move(*visitor));
    } catch (const Error&) {
      // A malformed message, or no descriptor left. A rank will knock again.
      std::this_thread::sleep_for(kPauseAfterFailure);
    }
  }
}

void Door::examine(Lobby::Visitor visitor) {
  if (!visitor.message.starts_with(kProtocol)) return;
  Introduction said;
  WireReader(std::string_view(visitor.message).substr(kProtocol.size()))
      .read(said.job, said.size, said.rank, said.challenge, said.proof);
  const std::string refusal = objection(said, visitor.greeting, membership_);
  if (refusal.empty()) {
    const std::string ours = proof(membership_, "rank 0", visitor.greeting, said.challenge);
    if (visitor.socket.send(encode(refusal, ours), Clock::now()) == IoStatus::kOk) {
      admit_(std::move(visitor.socket));
    }
    return;
  }
  const MutexLock lock(mutex_);
  if (refusals_.size() < kMostRefusalsKept && refusals_.insert(refusal).second) {
    std::fprintf(stderr, "lockstep: turned a process away: %s\n", refusal.c_str());
  }
  visitor.socket.send(encode(refusal, std::string()), Clock::now());
}

std::optional<Socket> enter(const Knock& knock, const Membership& membership, Deadline deadline) {
  const auto soon = [] { return Clock::now() + kGuessTime; };
  const auto in_time = [&] { return std::max(deadline, soon()); };
  const std::string place = absl::StrCat(knock.host, ":", knock.port);
  std::optional<Socket> socket = Socket::connect_once(
      knock.host, knock.port,
      knock.port_is_a_guess ? soon() : std::min(in_time(), Clock::now() + kConnectTime));
  if (!socket) return std::nullopt;
  std::string greeting;
  const IoStatus status = socket->receive(greeting, knock.port_is_a_guess ? soon() : in_time());
  if (status == IoStatus::kTimedOut && !knock.port_is_a_guess) {
    throw Error(absl::StrCat("rank 0 did not answer in time at ", place,
                             ": it is frozen, or that MASTER_PORT is in use by another program"));
  }
  if (status != IoStatus::kOk || !greeting.starts_with(kProtocol)) return std::nullopt;
  const auto job = decode<std::string>(std::string_view(greeting).substr(kProtocol.size()));
  if (knock.port_is_a_guess && job != membership.job) return std::nullopt;

  const std::string challenge = random_token();
  const std::string introduction =
      absl::StrCat(kProtocol, encode(membership.job, membership.size, knock.rank, challenge,
                                     proof(membership, "rank", greeting, challenge)));
  std::string verdict;
  if (socket->send(introduction, soon()) != IoStatus::kOk ||
      socket->receive(verdict, in_time()) != IoStatus::kOk) {
    return std::nullopt;
  }
  std::string refusal;
  std::string theirs;
  WireReader(verdict).read(refusal, theirs);
  if (!refusal.empty()) throw Error(absl::StrCat("turned away at ", place, ": ", refusal));
  if (theirs != proof(membership, "rank 0", greeting, challenge)) {
    throw Error(absl::StrCat("what answers at ", place, " does not know the job's secret"));
  }
  return socket;
}

}  // namespace lockstep::internal
