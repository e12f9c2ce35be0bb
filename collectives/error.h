#pragma once

#include <c10/util/Exception.h>

#include <string>
#include <utility>

namespace lockstep {

/// Lockstep's own errors; libtorch's pass through as they are. Unless it is a WorldError, the world
/// can still be used.
class Error : public c10::Error {
 public:
  explicit Error(std::string message) : c10::Error(std::move(message)) {}
};

/// The world has failed: a rank died, froze, threw or made a call that does not match its peers'.
/// Every rank gets one, and every later call that communicates throws it again.
class WorldError : public Error {
 public:
  using Error::Error;
};

/// A file is missing from a checkpoint, is cut short, or does not hold what its format says.
class DamagedFile : public Error {
 public:
  using Error::Error;
};

/// Thrown on every rank, under JoinOptions::throw_on_early_termination, once a rank has run out of
/// work. The Join is then over, and the world can still be used.
class EarlyTermination : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
