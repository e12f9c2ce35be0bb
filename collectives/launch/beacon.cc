#include "lockstep/collectives/launch/beacon.h"

#include <cstdint>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

using std::chrono::milliseconds;

constexpr int kFirstPort = 20000;
constexpr int kPortCount = 9000;
constexpr int kCandidates = 8;
constexpr int kStride = 1117;
constexpr milliseconds kAnswerTime{1000};
constexpr milliseconds kPause{20};

std::string greeting(const std::string& job) { return absl::StrCat("lockstep, ", job, ", port "); }

Listener listen_for(const std::string& address, const std::string& job) {
  const std::vector<int> ports = beacon_ports(job);
  for (const int port : ports) {
    try {
      return {address, port};
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // The next may be free.
    }
  }
  throw Error(absl::StrCat("cannot listen on any of the ports ", absl::StrJoin(ports, ", "),
                           ". Set MASTER_PORT"));
}

}  // namespace

std::vector<int> beacon_ports(const std::string& job) {
  const auto first =
      static_cast<int>(static_cast<std::uint32_t>(absl::ComputeCrc32c(job)) % kPortCount);
  std::vector<int> ports;
  for (int i = 0; i < kCandidates; ++i)
    ports.push_back(kFirstPort + ((first + (i * kStride)) % kPortCount));
  return ports;
}

Beacon::Beacon(const std::string& address, const std::string& job, int store_port)
    : thread_([this, listener = listen_for(address, job),
               message = absl::StrCat(greeting(job), store_port)] {
        while (!stopping_) {
          try {
            const std::optional<Socket> asker = listener.accept(Clock::now() + kPause);
            if (asker) asker->send(message, Clock::now() + kAnswerTime);
          } catch (const Error&) {
            std::this_thread::sleep_for(kPause);  // Out of descriptors. The rank will ask again.
          }
        }
      }) {}

Beacon::~Beacon() {
  stopping_ = true;
  thread_.join();
}

std::optional<int> find_beacon(const std::string& host, const std::string& job, Deadline deadline) {
  do {
    for (const int candidate : beacon_ports(job)) {
      const std::optional<Socket> socket =
          Socket::connect_once(host, candidate, Clock::now() + kAnswerTime);
      std::string message;
      if (!socket || socket->receive(message, Clock::now() + kAnswerTime) != IoStatus::kOk)
        continue;
      std::string_view rest = message;
      if (int port = 0; absl::ConsumePrefix(&rest, greeting(job)) && absl::SimpleAtoi(rest, &port))
        return port;
    }
    std::this_thread::sleep_for(kPause);
  } while (Clock::now() < deadline);
  return std::nullopt;
}

}  // namespace lockstep::internal
