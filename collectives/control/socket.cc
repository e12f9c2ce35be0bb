#include "lockstep/collectives/control/socket.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <map>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/wire.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

// Anything longer comes from a program that is not Lockstep.
constexpr std::uint32_t kMaxMessageBytes = 1U << 28U;
constexpr auto kConnectRetryDelay = std::chrono::milliseconds(20);

std::string last_error() { return std::generic_category().message(errno); }

struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
};

Address look_up(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw Error(absl::StrCat("cannot resolve the host name '", host, "': ", gai_strerror(code)));
  }
  const addrinfo* best = found;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET && best->ai_family != AF_INET) best = entry;
  }
  Address address;
  address.size = best->ai_addrlen;
  std::memcpy(&address.storage, best->ai_addr, best->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

std::string numeric_host(Address address) {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address.get(), address.size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

Address local_address(int fd) {
  Address address;
  getsockname(fd, address.get(), &address.size);
  return address;
}

FileDescriptor open_socket(int family, int type) {
  FileDescriptor fd(::socket(family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd.get() < 0) throw Error(absl::StrCat("cannot open a socket: ", last_error()));
  return fd;
}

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
  const std::string frame = encode(message);
  for (std::string_view rest = frame; !rest.empty();) {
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
  const bool has_ipv6 = FileDescriptor(::socket(AF_INET6, SOCK_STREAM, 0)).get() >= 0;
  const char* everywhere = has_ipv6 ? "::" : "0.0.0.0";
  Address local = look_up(address.empty() ? everywhere : address, port);
  fd_ = open_socket(local.family(), SOCK_STREAM);
  set_option(fd_.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (local.family() == AF_INET6) set_option(fd_.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(fd_.get(), local.get(), local.size) != 0 || listen(fd_.get(), SOMAXCONN) != 0) {
    const std::string cause = errno == EADDRINUSE ? "it is already in use" : last_error();
    throw Error(absl::StrCat("cannot listen on port ", port, address.empty() ? "" : " of ", address,
                             ": ", cause));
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

std::string resolve(const std::string& host) { return numeric_host(look_up(host, 0)); }

std::string address_towards(const std::string& host) {
  // Connecting a datagram socket only picks a route, so any port will do.
  Address remote = look_up(host, 1);
  const FileDescriptor fd = open_socket(remote.family(), SOCK_DGRAM);
  if (connect(fd.get(), remote.get(), remote.size) != 0) {
    throw Error(absl::StrCat("there is no route to '", host, "': ", last_error()));
  }
  return numeric_host(local_address(fd.get()));
}

std::string address_of_interface(const std::string& name) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) throw Error(absl::StrCat("cannot list interfaces: ", last_error()));
  std::map<std::string, Address> found;
  for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    // IPv4 addresses come first.
    Address address{.size = static_cast<socklen_t>(family == AF_INET ? sizeof(sockaddr_in)
                                                                     : sizeof(sockaddr_in6))};
    std::memcpy(&address.storage, entry->ifa_addr, address.size);
    found.emplace(entry->ifa_name, address);
  }
  freeifaddrs(all);
  if (found.contains(name)) return numeric_host(found[name]);
  std::string names;
  for (const auto& [each, address] : found) absl::StrAppend(&names, " ", each);
  throw Error(absl::StrCat("GLOO_SOCKET_IFNAME is '", name, "', but the interfaces of ",
                           host_name(), " that have an address are:", names));
}

bool is_loopback(const std::string& address) {
  return address == "::1" || address.starts_with("127.");
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace lockstep::internal
