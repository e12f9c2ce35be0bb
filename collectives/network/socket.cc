#include "lockstep/collectives/network/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <thread>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/addresses.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

// Anything longer comes from a program that is not Lockstep.
constexpr std::uint32_t kMaxMessageBytes = 1U << 28U;
constexpr auto kConnectRetryDelay = std::chrono::milliseconds(20);

void set_option(int fd, int level, int name, int value) {
  setsockopt(fd, level, name, &value, sizeof(value));
}

IoStatus wait_until_ready(int fd, std::int16_t events, Deadline deadline, int cancel_fd) {
  std::array<pollfd, 2> fds{{{fd, events, 0}, {cancel_fd, POLLIN, 0}}};
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (poll(fds.data(), fds.size(), static_cast<int>(std::clamp<std::int64_t>(left, 0, 60'000))) >
        0) {
      return fds[0].revents != 0 ? IoStatus::kOk : IoStatus::kCancelled;
    }
    if (left <= 0) return IoStatus::kTimedOut;
  }
}

bool try_again() { return errno == EAGAIN || errno == EINTR; }

// While nothing listens on a local port, the kernel may pick that very port as the source, and the
// socket then connects to itself.
bool has_real_peer(int fd) {
  Address peer;
  if (getpeername(fd, peer.get(), &peer.size) != 0) return false;
  const Address local = local_address(fd);
  return std::memcmp(&local.storage, &peer.storage, peer.size) != 0;
}

}  // namespace

Socket::Socket(FileDescriptor fd) : fd_(std::move(fd)) {
  set_option(fd_.get(), IPPROTO_TCP, TCP_NODELAY, 1);
}

std::optional<Socket> Socket::connect(const std::string& host, int port, Deadline deadline) {
  const std::string address = resolve(host);
  do {
    if (std::optional<Socket> socket = connect_once(address, port, deadline)) return socket;
    std::this_thread::sleep_for(kConnectRetryDelay);
  } while (Clock::now() < deadline);
  return std::nullopt;
}

std::optional<Socket> Socket::connect_once(const std::string& host, int port, Deadline deadline) {
  Address address = look_up(host, port);
  FileDescriptor fd = open_socket(address.family(), SOCK_STREAM);
  set_option(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if ((::connect(fd.get(), address.get(), address.size) == 0 || errno == EINPROGRESS) &&
      wait_until_ready(fd.get(), POLLOUT, deadline, -1) == IoStatus::kOk &&
      has_real_peer(fd.get())) {
    return Socket(std::move(fd));
  }
  return std::nullopt;
}

IoStatus Socket::send(std::string_view message, Deadline deadline, int cancel_fd) const {
  return send_exactly(encode(message), deadline, cancel_fd);
}

IoStatus Socket::send_exactly(std::string_view bytes, Deadline deadline, int cancel_fd) const {
  for (std::string_view rest = bytes; !rest.empty();) {
    const ssize_t sent = ::send(fd(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      rest.remove_prefix(sent);
      continue;
    }
    if (!try_again()) return IoStatus::kClosed;
    const IoStatus status = wait_until_ready(fd(), POLLOUT, deadline, cancel_fd);
    if (status != IoStatus::kOk) return status;
  }
  return IoStatus::kOk;
}

IoStatus Socket::receive(std::string& message, Deadline deadline, int cancel_fd) const {
  std::uint32_t size = 0;
  const IoStatus status =
      receive_exactly(reinterpret_cast<char*>(&size), sizeof(size), deadline, cancel_fd);
  if (status != IoStatus::kOk) return status;
  if (size > kMaxMessageBytes) return IoStatus::kClosed;
  message.resize(size);
  return receive_exactly(message.data(), size, deadline, cancel_fd);
}

IoStatus Socket::receive_exactly(char* data, std::size_t size, Deadline deadline,
                                 int cancel_fd) const {
  for (std::size_t done = 0; done < size;) {
    const ssize_t received = recv(fd(), data + done, size - done, 0);
    if (received > 0) {
      done += received;
      continue;
    }
    if (received == 0 || !try_again()) return IoStatus::kClosed;
    const IoStatus status = wait_until_ready(fd(), POLLIN, deadline, cancel_fd);
    if (status != IoStatus::kOk) return status;
  }
  return IoStatus::kOk;
}

Listener::Listener(const std::string& address, int port) {
  Address local = look_up(address, port);
  fd_ = open_socket(local.family(), SOCK_STREAM);
  set_option(fd_.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(fd_.get(), local.get(), local.size) != 0 || listen(fd_.get(), SOMAXCONN) != 0) {
    const std::string cause = errno == EADDRINUSE ? "it is already in use" : last_error();
    throw Error(absl::StrCat("cannot listen on port ", port, " of ", address, ": ", cause));
  }
}

std::optional<Socket> Listener::accept(Deadline deadline) const {
  while (wait_until_ready(fd_.get(), POLLIN, deadline, -1) == IoStatus::kOk) {
    FileDescriptor fd(accept4(fd_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (fd.get() >= 0) return Socket(std::move(fd));
    if (!try_again() && errno != ECONNABORTED) {
      throw Error(absl::StrCat("cannot accept a connection: ", last_error()));
    }
  }
  return std::nullopt;
}

int Listener::port() const {
  // The port lies at the same offset in both address families.
  const Address address = local_address(fd_.get());
  return ntohs(reinterpret_cast<const sockaddr_in*>(&address.storage)->sin_port);
}

}  // namespace lockstep::internal
