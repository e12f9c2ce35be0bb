// Ownership and error handling for system calls.
#pragma once

#include <string>
#include <string_view>

#include "lockstep/collectives/network/file_descriptor.h"

namespace lockstep::internal::cli {

// Returns a system call's result. If it is -1, throws a CommandError: "cannot ACTION: reason".
int checked(int result, std::string_view action);

// An environment variable's value, or empty.
std::string variable(const char* name);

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
