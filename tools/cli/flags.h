#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/tools/cli/command.h"

namespace lockstep::internal::cli {

// One subcommand's flags, written --name=value or --name value. Abseil's flags are global, so each
// command would accept every other's, and they would claim those of the program to be launched.
class Flags {
 public:
  // `help` is printed above the list of flags.
  Flags(std::string command, std::string help);

  // A flag that is given overwrites `value`, which must outlive parse().
  void add_integer(std::string name, std::string help, int least, int most, int& value);
  void add_text(std::string name, std::string placeholder, std::string help, std::string& value);
  // It may be given several times.
  void add_list(std::string name, std::string placeholder, std::string help,
                std::vector<std::string>& values);
  void add_choice(std::string name, const std::vector<std::string>& choices,
                  const std::string& help, std::string& value);
  // Such as 80GiB or 512MiB.
  void add_bytes(std::string name, std::string help, double& value);
  void add_duration(std::string name, std::string help, absl::Duration& value);

  // Reads flags up to "--" or the first other word, and returns the rest. For --help, prints the
  // help and returns nothing. Throws CommandError.
  std::optional<Arguments> parse(Arguments arguments) const;

  // The same, for a command that takes one folder, before or after its flags.
  std::optional<std::string> parse_with_folder(Arguments arguments) const;

  CommandError usage_error(std::string_view problem) const;

 private:
  struct Flag {
    std::string name;
    std::string placeholder;
    std::string help;
    std::string expected;
    std::function<bool(std::string_view)> set;
  };

  void print_help() const;

  std::string command_;
  std::string help_;
  std::vector<Flag> flags_;
};

}  // namespace lockstep::internal::cli
