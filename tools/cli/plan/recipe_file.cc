#include "lockstep/tools/cli/plan/recipe_file.h"

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/tools/cli/command.h"

namespace lockstep::internal::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kLongestPlan = 1 << 16;

std::string heading_for(std::string_view flags) {
  return absl::StrFormat("# Written by lockstep plan, which replaces it only if unedited. (%08x)",
                         static_cast<std::uint32_t>(absl::ComputeCrc32c(flags)));
}

bool is_unedited_plan(const std::string& path) {
  std::ifstream file(path);
  std::string heading;
  std::string flags(kLongestPlan, '\0');
  std::getline(file, heading);
  flags.resize(file.read(flags.data(), kLongestPlan).gcount());
  return heading == heading_for(flags);
}

}  // namespace

// A flag file has a flag per line, and no quoting.
std::string path_flag(std::string_view name, const std::string& path) {
  const std::string whole = fs::absolute(path);
  if (whole.find_first_of("\r\n") != std::string::npos)
    throw CommandError(absl::StrCat("a flag file cannot hold the line break in ", name));
  return absl::StrCat(name, "=", whole, "\n");
}

void write_recipe(const std::string& path, const std::string& flags) {
  if (std::error_code error; fs::is_regular_file(path, error) && fs::file_size(path, error) > 0 &&
                             !is_unedited_plan(path)) {
    throw CommandError(absl::StrCat("'", path,
                                    "' is not an earlier plan, or has been edited; remove it, or "
                                    "give another --output"));
  }
  if (!(std::ofstream(path) << heading_for(flags) << '\n' << flags << std::flush)) {
    throw CommandError(absl::StrCat("cannot write '", path, "': ", std::strerror(errno)));
  }
}

}  // namespace lockstep::internal::cli
