#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "lockstep/collectives/network/file_descriptor.h"

namespace lockstep::internal {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

enum class IoStatus : std::uint8_t { kOk, kClosed, kTimedOut, kCancelled };

// A TCP connection that carries whole messages. One thread may send while another receives.
class Socket {
 public:
  explicit Socket(FileDescriptor fd);

  // Retries until the deadline, as the other side may not have started. Throws if `host` does not
  // resolve.
  static std::optional<Socket> connect(const std::string& host, int port, Deadline deadline);
  // The same, with no retry.
  static std::optional<Socket> connect_once(const std::string& host, int port, Deadline deadline);

  // These give up once `cancel_fd` is readable. After a failure the connection is unusable.
  IoStatus send(std::string_view message, Deadline deadline, int cancel_fd = -1) const;
  IoStatus receive(std::string& message, Deadline deadline, int cancel_fd = -1) const;

  // The same, for bytes whose number both sides know.
  IoStatus send_exactly(std::string_view bytes, Deadline deadline, int cancel_fd) const;
  IoStatus receive_exactly(char* data, std::size_t size, Deadline deadline, int cancel_fd) const;

  int fd() const { return fd_.get(); }

 private:
  FileDescriptor fd_;
};

class Listener {
 public:
  // `address` is numeric. Port 0 picks a free one. Throws on failure.
  Listener(const std::string& address, int port);

  std::optional<Socket> accept(Deadline deadline) const;
  int port() const;
  int fd() const { return fd_.get(); }

 private:
  FileDescriptor fd_;
};

}  // namespace lockstep::internal
