// What every subcommand of `lockstep` shares.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace lockstep::internal::cli {

using Arguments = std::span<const std::string>;

struct Command {
  std::string_view name;
  std::string_view summary;
  int (*run)(Arguments arguments);  // Takes what follows the name, and returns the exit code.
};

// Ends a command with a one-line message.
class CommandError : public std::runtime_error {
 public:
  static constexpr int kBadUsage = 2;

  explicit CommandError(const std::string& message, int exit_code = 1)
      : std::runtime_error(message), exit_code_(exit_code) {}

  int exit_code() const { return exit_code_; }

 private:
  int exit_code_;
};

}  // namespace lockstep::internal::cli
