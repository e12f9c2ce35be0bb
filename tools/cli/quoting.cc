#include "lockstep/tools/cli/quoting.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace lockstep::internal::cli {

std::string shell_word(std::string_view text) {
  // In a command's first word, '=' would make an assignment.
  const bool is_flag = text.starts_with('-');
  const auto is_plain = [is_flag](char c) {
    return absl::ascii_isalnum(c) ||
           std::string_view("_-./,:@+").find(c) != std::string_view::npos || (is_flag && c == '=');
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  // sbatch refuses a script with a carriage return.
  return absl::StrCat(
      "'", absl::StrReplaceAll(text, {{"'", R"('\'')"}, {"\r", R"sh('"$(printf '\r')"')sh"}}), "'");
}

std::string shell_words(Arguments words) {
  return absl::StrJoin(
      words, " ", [](std::string* out, const std::string& word) { out->append(shell_word(word)); });
}

std::string own_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

}  // namespace lockstep::internal::cli
