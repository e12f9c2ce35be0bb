#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "nlohmann/json.hpp"

namespace lockstep::internal {

// For safetensors headers, their indexes and manifests.
inline constexpr std::int64_t kMaxJsonBytes = 32 << 20;
inline constexpr int kMaxJsonDepth = 16;

// JSON from a file that may hold anything. Every error is a DamagedFile that names the file.
class JsonFile {
 public:
  // `text` must be an object.
  JsonFile(std::filesystem::path path, std::string_view text);

  const nlohmann::json& root() const { return root_; }

  // These check the type of a member of `parent`.
  const nlohmann::json& object(const nlohmann::json& parent, const std::string& key) const;
  const nlohmann::json& array(const nlohmann::json& parent, const std::string& key) const;
  const std::string& text(const nlohmann::json& parent, const std::string& key) const;
  // A whole number from 0 to 2^62.
  std::int64_t count(const nlohmann::json& parent, const std::string& key) const;
  std::int64_t as_count(const nlohmann::json& value, std::string_view what) const;

  // Throws unless `name` is a path that stays within the file's folder.
  void require_inside(const std::string& name) const;
  [[noreturn]] void fail(std::string_view why) const;

 private:
  const nlohmann::json& member(const nlohmann::json& parent, const std::string& key,
                               nlohmann::json::value_t type) const;

  std::filesystem::path path_;
  nlohmann::json root_;
};

// Whether `name` is a relative path with no "." or ".." in it.
bool stays_inside(const std::string& name);

}  // namespace lockstep::internal
