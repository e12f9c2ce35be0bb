#include "lockstep/collectives/network/lobby.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <vector>

#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

constexpr auto kTimeToSpeak = std::chrono::seconds(10);
constexpr std::int64_t kLongestPollMs = 1000;
constexpr std::size_t kHeaderBytes = sizeof(std::uint32_t);

enum class Progress : std::uint8_t { kPartial, kWhole, kUseless };

// Adds what has arrived to `frame`, and takes nothing of a second message.
Progress read_more(int fd, std::string& frame) {
  while (true) {
    const std::size_t had = frame.size();
    const std::size_t body = had < kHeaderBytes ? 0 : decode<std::uint32_t>(frame);
    if (body > Lobby::kMaxMessageBytes) return Progress::kUseless;
    if (had == kHeaderBytes + body) return Progress::kWhole;
    frame.resize(kHeaderBytes + body);
    const ssize_t received = recv(fd, &frame[had], frame.size() - had, 0);
    const bool may_come = received < 0 && (errno == EAGAIN || errno == EINTR);
    frame.resize(had + std::max<ssize_t>(received, 0));
    if (received <= 0) return may_come ? Progress::kPartial : Progress::kUseless;
  }
}

}  // namespace

std::optional<Lobby::Visitor> Lobby::next(Deadline deadline, int cancel_fd) {
  do {
    std::vector<pollfd> fds = {{cancel_fd, POLLIN, 0}, {listener_.fd(), POLLIN, 0}};
    for (const Waiting& each : waiting_) fds.push_back({each.visitor.socket.fd(), POLLIN, 0});
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    poll(fds.data(), fds.size(),
         static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, kLongestPollMs)));
    if (fds[0].revents != 0) break;

    auto polled = fds.begin() + 2;
    for (auto each = waiting_.begin(); each != waiting_.end(); ++polled) {
      const Progress progress =
          polled->revents == 0 ? Progress::kPartial : read_more(polled->fd, each->visitor.message);
      if (progress == Progress::kWhole) {
        Visitor visitor = std::move(each->visitor);
        waiting_.erase(each);
        visitor.message.erase(0, kHeaderBytes);
        return visitor;
      }
      const bool stays = progress == Progress::kPartial && Clock::now() < each->deadline;
      each = stays ? std::next(each) : waiting_.erase(each);
    }
    if (fds[1].revents != 0) accept_one();
  } while (Clock::now() < deadline);
  return std::nullopt;
}

void Lobby::accept_one() {
  std::optional<Socket> socket = listener_.accept(Clock::now());
  if (!socket) return;
  Visitor visitor{std::move(*socket), greet_ ? greet_() : ""};
  // A new connection's buffer has room for it.
  if (greet_ && visitor.socket.send(visitor.greeting, Clock::now()) != IoStatus::kOk) return;
  waiting_.push_back({std::move(visitor), Clock::now() + kTimeToSpeak});
}

}  // namespace lockstep::internal
