#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace transformer {

/// What a model's folder has for its tokenizer, its chat templates and generation, by relative
/// path.
std::map<std::string, std::string> read_tokenizer_files(const std::filesystem::path& folder);

/// Whether a model's folder has what turns text into its tokens.
bool has_tokenizer(const std::filesystem::path& folder);

}  // namespace transformer
