#include "lockstep/examples/transformer/data/file_kinds.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;

constexpr auto kContainerExtensions = std::to_array<std::string_view>(
    {".7z",  ".arrow",    ".bz2", ".feather", ".gz",  ".json", ".jsonl",
     ".lz4", ".ndjson",   ".npz", ".parquet", ".pkl", ".pt",   ".safetensors",
     ".tar", ".tfrecord", ".tgz", ".xz",      ".zip", ".zst"});
// Those of gzip, Zstandard, xz, zip, bzip2, Parquet and Arrow. None starts a plausible text.
constexpr auto kContainerMagics =
    std::to_array<std::string_view>({"\x1f\x8b\x08", "\x28\xb5\x2f\xfd", "\3757zXZ", "PK\x03\x04",
                                     "BZh91AY&SY", "PAR1\x15", "ARROW1"});
constexpr std::string_view kNpyMagic = "\x93NUMPY";

std::string extension_of(const fs::path& path) {
  return absl::AsciiStrToLower(path.extension().native());
}

std::string_view between(std::string_view text, std::string_view before, char after) {
  const std::size_t found = text.find(before);
  if (found == std::string_view::npos) return {};
  text.remove_prefix(found + before.size());
  return text.substr(0, text.find(after));
}

}  // namespace

bool is_token_file(const fs::path& path) {
  return extension_of(path) == ".bin" || extension_of(path) == ".npy";
}

void refuse_container(const fs::path& path, std::string_view start) {
  const auto starts_so = [&](std::string_view magic) { return start.starts_with(magic); };
  if (std::ranges::count(kContainerExtensions, extension_of(path)) == 0 &&
      std::ranges::none_of(kContainerMagics, starts_so))
    return;
  fail("data file '", path.string(),
       "' is compressed or structured, and would be trained on byte by byte. Convert it with "
       "//examples/transformer:tokenise");
}

std::optional<NpyHeader> parse_npy_header(const fs::path& path, std::string_view start) {
  if (!start.starts_with(kNpyMagic)) return std::nullopt;
  // The magic, a version, a length, and a line that has a Python dictionary.
  const std::size_t open =
      std::min<std::size_t>(start.size() > 6 && start[6] == 1 ? 10 : 12, start.size());
  const std::size_t end = start.find('\n', open);
  const std::string_view text = start.substr(open, end - open);
  const std::string_view type = between(text, "'descr': '", '\'');
  if (end == std::string_view::npos || type.size() != 3 || !absl::StrContains("<|", type[0]) ||
      !absl::StrContains("ui", type[1]) || !absl::StrContains("1248", type[2])) {
    fail("data file '", path.string(), "' is no NumPy array of little-endian integers");
  }
  NpyHeader header{static_cast<std::int64_t>(end + 1), type[2] - '0', type[1] == 'i', 1};
  int long_dimensions = 0;
  for (const std::string_view word :
       absl::StrSplit(between(text, "'shape': (", ')'), ',', absl::SkipWhitespace())) {
    std::uint64_t size = 0;
    if (!absl::SimpleAtoi(word, &size)) fail("data file '", path.string(), "' has a damaged shape");
    header.tokens *= static_cast<double>(size);
    long_dimensions += size > 1 ? 1 : 0;
  }
  if (long_dimensions > 1 && absl::StrContains(text, "'fortran_order': True")) {
    fail("data file '", path.string(),
         "' is stored by columns; save it after np.ascontiguousarray");
  }
  return header;
}

}  // namespace transformer
