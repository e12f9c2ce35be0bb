// Names and addresses, of this host and of others.
#pragma once

#include <sys/socket.h>

#include <string>

#include "lockstep/collectives/network/file_descriptor.h"

namespace lockstep::internal {

struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
};

// These throw on failure.
Address look_up(const std::string& host, int port);
FileDescriptor open_socket(int family, int type);

Address local_address(int fd);
// What errno says.
std::string last_error();

// The numeric address of `host`, IPv4 if it has one. Throws if it does not resolve.
std::string resolve(const std::string& host);

// The numeric address of this host's interface towards `host`. Sends nothing.
std::string address_towards(const std::string& host);

// The same, of an interface such as eth0. Throws, listing the interfaces, if it has none.
std::string address_of_interface(const std::string& name);

// The same, of the interface with the default route, or else of the only one. Loopback if there is
// no other. Throws if that leaves a choice.
std::string main_address();

// Of a numeric address.
bool is_own_address(const std::string& address);
bool is_loopback(const std::string& address);

std::string host_name();

}  // namespace lockstep::internal
