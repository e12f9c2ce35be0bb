// Ownership and error handling for system calls.
#pragma once

#include <string_view>
#include <utility>

namespace lockstep::internal::cli {

// Returns a system call's result. If it is -1, throws a CommandError: "cannot ACTION: reason".
int checked(int result, std::string_view action);

class FileDescriptor {
 public:
  explicit FileDescriptor(int fd = -1) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor() { close(); }

  int get() const { return fd_; }
  void close();

 private:
  int fd_;
};

// Neither end survives an exec.
struct Pipe {
  Pipe();

  FileDescriptor reader;
  FileDescriptor writer;
};

// Returns false if the file takes no more.
bool write_all(int fd, std::string_view bytes);

// Points closed standard streams at /dev/null, so that no pipe takes their numbers.
void open_standard_streams();

}  // namespace lockstep::internal::cli
