#include "lockstep/tools/cli/flags.h"

#include <algorithm>
#include <iostream>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace lockstep::internal::cli {

Flags::Flags(std::string command, std::string help)
    : command_(std::move(command)), help_(std::move(help)) {}

void Flags::add_integer(std::string name, std::string help, int least, int most, int& value) {
  flags_.push_back({std::move(name), "N", std::move(help),
                    absl::StrCat("a whole number from ", least, " to ", most),
                    [least, most, &value](std::string_view text) {
                      return absl::SimpleAtoi(text, &value) && least <= value && value <= most;
                    }});
}

void Flags::add_duration(std::string name, std::string help, absl::Duration& value) {
  flags_.push_back({std::move(name), "TIME", std::move(help), "a time such as 500ms, 10s or 2m",
                    [&value](std::string_view text) {
                      return absl::ParseDuration(text, &value) && value >= absl::ZeroDuration();
                    }});
}

std::optional<Arguments> Flags::parse(Arguments arguments) const {
  size_t next = 0;
  while (next < arguments.size() && arguments[next].starts_with('-')) {
    const std::string_view word = arguments[next++];
    if (word == "--") break;
    if (word == "--help" || word == "-h") {
      print_help();
      return std::nullopt;
    }
    const std::string_view name = word.substr(0, word.find('='));
    const auto flag = std::ranges::find(flags_, name, &Flag::name);
    if (flag == flags_.end()) throw usage_error(absl::StrCat("unknown flag ", name));

    std::string_view value;
    if (name.size() < word.size()) {
      value = word.substr(name.size() + 1);
    } else if (next < arguments.size() && arguments[next] != "--") {
      value = arguments[next++];
    }
    if (!flag->set(value)) {
      throw usage_error(absl::StrCat(name, " needs ", flag->expected, ", not '", value, "'"));
    }
  }
  return arguments.subspan(next);
}

CommandError Flags::usage_error(std::string_view problem) const {
  return CommandError(absl::StrCat(problem, "; see 'lockstep ", command_, " --help'"),
                      CommandError::kBadUsage);
}

void Flags::print_help() const {
  std::cout << help_ << "\nFlags:\n";
  for (const Flag& flag : flags_) {
    std::cout << absl::StrFormat("  %-20s%s\n", flag.name + "=" + flag.placeholder, flag.help);
  }
}

}  // namespace lockstep::internal::cli
