#include "lockstep/collectives/network/addresses.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <map>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

// Reserved for documentation (RFC 5737), so only a default route leads there.
constexpr char kAddressOfNoHost[] = "203.0.113.1";

std::string numeric_host(Address address) {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address.get(), address.size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

// The first address of each, by name.
std::map<std::string, Address> interfaces() {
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
  return found;
}

}  // namespace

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

std::string last_error() { return std::generic_category().message(errno); }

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
  std::map<std::string, Address> found = interfaces();
  if (found.contains(name)) return numeric_host(found[name]);
  std::string names;
  for (const auto& [each, address] : found) absl::StrAppend(&names, " ", each);
  throw Error(absl::StrCat("GLOO_SOCKET_IFNAME is '", name, "', but the interfaces of ",
                           host_name(), " that have an address are:", names));
}

std::string main_address() {
  try {
    return address_towards(kAddressOfNoHost);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // There is no default route.
  }
  std::map<std::string, Address> found = interfaces();
  std::erase_if(found, [](const auto& each) { return is_loopback(numeric_host(each.second)); });
  if (found.size() > 1) {
    throw Error(absl::StrCat(host_name(), " has several interfaces and no default route. Say with ",
                             "GLOO_SOCKET_IFNAME through which the other hosts reach it"));
  }
  return found.empty() ? "127.0.0.1" : numeric_host(found.begin()->second);
}

bool is_own_address(const std::string& address) {
  Address local = look_up(address, 0);
  return bind(open_socket(local.family(), SOCK_DGRAM).get(), local.get(), local.size) == 0;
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
