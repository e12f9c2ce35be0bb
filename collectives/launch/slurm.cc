#include "lockstep/collectives/launch/slurm.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/addresses.h"

namespace lockstep::internal {
namespace {

bool is_plain_name(std::string_view name) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  return !name.empty() && name.front() != '-' && std::ranges::all_of(name, is_plain);
}

}  // namespace

std::string first_slurm_node(std::string_view list) {
  std::string node;
  for (std::string_view rest = list; !rest.empty() && rest.front() != ',';) {
    const std::size_t close = rest.find(']');
    if (rest.front() == '[' && close != std::string_view::npos) {
      node += rest.substr(1, rest.find_first_of(",-]") - 1);
      rest.remove_prefix(close + 1);
    } else {
      node += rest.front();
      rest.remove_prefix(1);
    }
  }
  if (!is_plain_name(node)) throw Error(absl::StrCat("'", list, "' is no list of Slurm nodes"));
  return node;
}

std::string slurm_address(const std::string& node) {
  try {
    resolve(node);
    return node;
  } catch (const Error&) {
    if (!is_plain_name(node)) throw;
  }
  const std::string command = absl::StrCat("timeout 30 scontrol show node ", node, " 2>/dev/null");
  // NOLINTNEXTLINE(bugprone-command-processor): the name has no character that a shell acts on.
  const std::unique_ptr<FILE, int (*)(FILE*)> pipe(popen(command.c_str(), "re"), pclose);
  std::array<char, 1 << 14> text{};
  const std::size_t size = pipe ? std::fread(text.data(), 1, text.size(), pipe.get()) : 0;
  for (std::string_view word :
       absl::StrSplit(std::string_view(text.data(), size), absl::ByAnyChar(" \n"))) {
    if (absl::ConsumePrefix(&word, "NodeAddr=")) return std::string(word);
  }
  return node;
}

}  // namespace lockstep::internal
