#include "lockstep/examples/transformer/flag_files.h"

#include <cerrno>
#include <cstring>
#include <fstream>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

constexpr int kMostFiles = 100;

void read_flags(const std::string& path, std::vector<std::string>& flags) {
  std::ifstream file(path);
  int number = 1;
  for (std::string line; std::getline(file, line); ++number) {
    const std::string_view flag =
        absl::StripAsciiWhitespace(absl::StripPrefix(line, "\xEF\xBB\xBF"));
    if (flag.empty() || flag.starts_with('#')) continue;
    if (!flag.starts_with('-') || flag == "--" || flag.find('\r') != std::string_view::npos) {
      fail("line ", number, " of flag file '", path, "' is not one --flag=value in UTF-8");
    }
    flags.emplace_back(flag);
  }
  if (!file.eof()) fail("cannot read flag file '", path, "': ", std::strerror(errno));
}

}  // namespace

std::vector<std::string> expand_flag_files(std::vector<std::string> arguments) {
  int files = 0;
  for (auto argument = arguments.begin(); argument != arguments.end() && *argument != "--";) {
    std::string_view rest = *argument;
    const bool names_files =
        absl::ConsumePrefix(&rest, "--flagfile") || absl::ConsumePrefix(&rest, "-flagfile");
    const bool value_follows = rest.empty() && argument + 1 != arguments.end();
    if (!names_files || !(value_follows || absl::ConsumePrefix(&rest, "="))) {
      ++argument;
      continue;
    }
    std::vector<std::string> flags;
    for (const std::string_view path :
         absl::StrSplit(value_follows ? argument[1] : rest, ',', absl::SkipEmpty())) {
      if (++files > kMostFiles)
        fail("there are over ", kMostFiles, " flag files; does '", path, "' include itself?");
      read_flags(std::string(path), flags);
    }
    argument = arguments.insert(arguments.erase(argument, argument + (value_follows ? 2 : 1)),
                                flags.begin(), flags.end());
  }
  return arguments;
}

}  // namespace transformer
