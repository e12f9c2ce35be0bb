#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <vector>
#include "nlohmann/json.hpp"

namespace transformer {

/// A Hugging Face config.json. Each setting is crossed off as it is read, so that none is ignored
/// by accident. Errors name the file and the setting.
class ConfigJson {
 public:
  using Names = std::vector<std::string_view>;

  explicit ConfigJson(const std::string& path);
  /// `path` only names it in errors.
  ConfigJson(std::string path, nlohmann::json settings);

  const std::string& path() const { return path_; }
  /// What has not been read yet.
  const nlohmann::json& unread() const { return unread_; }

  /// Whether the setting is there, and null. If so, it counts as read.
  bool take_null(std::string_view name);
  /// A positive whole number, under any of its `names`. Null counts as absent.
  std::optional<std::int64_t> size(const Names& names);
  /// A position in a list of `count`, which counts from the end if it is negative. Likewise.
  std::optional<std::int64_t> index(std::string_view name, std::int64_t count);
  /// A number from 0 up to but excluding 1.
  std::optional<double> fraction(std::string_view name);
  std::optional<double> positive(std::string_view name);
  std::optional<double> from_zero(std::string_view name);
  std::optional<bool> flag(std::string_view name);
  /// One of the `implemented` strings, under any of its `names`.
  std::optional<std::string> choice(const Names& names, const Names& implemented);
  /// A list of `count` of the `implemented` strings. Null counts as absent.
  std::optional<std::vector<std::string>> choices(std::string_view name, std::int64_t count,
                                                  const Names& implemented);
  /// A whole number from 0.
  std::optional<std::int64_t> count(std::string_view name);
  /// A list of those. Null counts as empty.
  std::vector<std::int64_t> counts(std::string_view name);
  /// The settings within an object. Null counts as absent.
  std::optional<ConfigJson> section(std::string_view name);
  /// Throws if the setting is present and is none of the `implemented` values, given as JSON.
  void require(std::string_view name, const Names& implemented);
  void ignore(const Names& names);

  /// Throws if a setting is left, other than those that affect no model's training.
  /// `explanation` ends the message.
  void refuse_unread(std::string_view explanation = "");

 private:
  std::optional<nlohmann::json> take(std::string_view name);

  std::string path_;
  nlohmann::json unread_;
};

}  // namespace transformer
