#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

namespace transformer {

/// Whether its name says that it has tokens, and not text.
bool is_token_file(const std::filesystem::path& path);

/// Throws if a file's name or first bytes show that it is compressed or structured, so that its
/// bytes are not the text that was meant.
void refuse_container(const std::filesystem::path& path, std::string_view start);

struct NpyHeader {
  std::int64_t bytes;
  std::int64_t token_bytes;
  bool is_signed;
  double tokens;  ///< A damaged shape may be beyond any integer.
};
/// Nothing unless `start` is that of NumPy's format. Throws unless the array is of integers.
std::optional<NpyHeader> parse_npy_header(const std::filesystem::path& path,
                                          std::string_view start);

}  // namespace transformer
