#include "lockstep/tools/cli/flags.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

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

void Flags::add_text(std::string name, std::string placeholder, std::string help,
                     std::string& value) {
  flags_.push_back({std::move(name), std::move(placeholder), std::move(help), "a value",
                    [&value](std::string_view text) { return !(value = text).empty(); }});
}

void Flags::add_list(std::string name, std::string placeholder, std::string help,
                     std::vector<std::string>& values) {
  flags_.push_back(
      {std::move(name), std::move(placeholder), std::move(help), "a value",
       [&values](std::string_view text) { return !values.emplace_back(text).empty(); }});
}

void Flags::add_choice(std::string name, const std::vector<std::string>& choices,
                       const std::string& help, std::string& value) {
  const std::string listed = absl::StrJoin(choices, ", ");
  flags_.push_back({std::move(name), "NAME", absl::StrCat(help, ": ", listed), "one of " + listed,
                    [choices, &value](std::string_view text) {
                      value = absl::AsciiStrToLower(text);
                      return std::ranges::count(choices, value) > 0;
                    }});
}

void Flags::add_bytes(std::string name, std::string help, double& value) {
  const auto set = [&value](std::string_view text) {
    const std::string lower = absl::AsciiStrToLower(text);
    std::string_view rest = lower;
    // Data sheets write GB for 2^30 bytes of memory too.
    if (!absl::ConsumeSuffix(&rest, "ib")) absl::ConsumeSuffix(&rest, "b");
    const std::size_t unit =
        rest.empty() ? std::string_view::npos : std::string_view("mgt").find(rest.back());
    if (unit == std::string_view::npos ||
        !absl::SimpleAtod(rest.substr(0, rest.size() - 1), &value))
      return false;
    value = std::ldexp(value, 20 + (10 * static_cast<int>(unit)));
    return value > 0 && std::isfinite(value);
  };
  flags_.push_back(
      {std::move(name), "SIZE", std::move(help), "a size such as 80GiB or 512MiB", set});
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

std::optional<std::string> Flags::parse_with_folder(Arguments arguments) const {
  const std::optional<Arguments> words = parse(arguments);
  if (!words) return std::nullopt;
  if (words->empty() || words->front().empty()) throw usage_error("there is no folder");
  const std::optional<Arguments> rest = parse(words->subspan(1));
  if (!rest) return std::nullopt;
  if (!rest->empty()) throw usage_error("give one folder");
  return words->front();
}

CommandError Flags::usage_error(std::string_view problem) const {
  return CommandError(absl::StrCat(problem, "; see 'lockstep ", command_, " --help'"),
                      CommandError::kBadUsage);
}

void Flags::print_help() const {
  std::cout << help_ << "\nFlags:\n";
  for (const Flag& flag : flags_) {
    std::cout << absl::StrFormat("  %-24s%s\n", flag.name + "=" + flag.placeholder, flag.help);
  }
}

}  // namespace lockstep::internal::cli
