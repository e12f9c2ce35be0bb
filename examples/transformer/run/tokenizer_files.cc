#include "lockstep/examples/transformer/run/tokenizer_files.h"

#include <fnmatch.h>
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <sstream>
#include <system_error>
#include <vector>

#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;

constexpr char kGeneration[] = "generation_config.json";
constexpr const char* kPatterns[] = {kGeneration,
                                     "added_tokens.json",
                                     "additional_chat_templates/*.jinja",
                                     "chat_template.jinja",
                                     "chat_template.json",
                                     "merges.txt",
                                     "special_tokens_map.json",
                                     "tekken.json",
                                     "tokenization_*.py",
                                     "tokenizer.json",
                                     "tokenizer.model.v*",
                                     "tokenizer_config.json",
                                     "vocab.json",
                                     "vocab.txt",
                                     "*.model",
                                     "*.tiktoken"};

std::vector<std::string> list(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path within : {"", "additional_chat_templates"}) {
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / within, error)) {
      const std::string name = within / entry.path().filename();
      const auto matches = [&](const char* pattern) {
        return fnmatch(pattern, name.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0;
      };
      if (entry.is_regular_file(error) && std::ranges::any_of(kPatterns, matches))
        names.push_back(name);
    }
  }
  return names;
}

}  // namespace

std::map<std::string, std::string> read_tokenizer_files(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const std::string& name : list(folder)) {
    const std::ifstream file(folder / name, std::ios::binary);
    if (!file) fail("cannot read '", (folder / name).string(), "': ", std::strerror(errno));
    std::ostringstream bytes;
    bytes << file.rdbuf();
    files[name] = std::move(bytes).str();
  }
  return files;
}

bool has_tokenizer(const fs::path& folder) {
  return std::ranges::any_of(list(folder),
                             [](const std::string& name) { return name != kGeneration; });
}

}  // namespace transformer
