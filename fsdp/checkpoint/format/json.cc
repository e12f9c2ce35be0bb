#include "lockstep/fsdp/checkpoint/format/json.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lockstep/offload/io/file.h"

namespace lockstep::internal {
namespace {

using nlohmann::json;

constexpr std::uint64_t kMaxCount = std::uint64_t{1} << 62;

// The parser's own callback could tell, but it makes parsing quadratic.
bool is_too_deep(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '{' || c == '[') {
      if (++depth > kMaxJsonDepth) return true;
    } else if (c == '}' || c == ']') {
      --depth;
    }
  }
  return false;
}

}  // namespace

JsonFile::JsonFile(std::filesystem::path path, std::string_view text) : path_(std::move(path)) {
  if (is_too_deep(text)) fail(absl::StrCat("its JSON is nested over ", kMaxJsonDepth, " deep"));
  root_ = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!root_.is_object()) fail("it has no valid JSON object where one belongs");
}

const json& JsonFile::object(const json& parent, const std::string& key) const {
  return member(parent, key, json::value_t::object);
}

const json& JsonFile::array(const json& parent, const std::string& key) const {
  return member(parent, key, json::value_t::array);
}

const std::string& JsonFile::text(const json& parent, const std::string& key) const {
  return member(parent, key, json::value_t::string).get_ref<const std::string&>();
}

std::int64_t JsonFile::count(const json& parent, const std::string& key) const {
  return as_count(member(parent, key, json::value_t::number_unsigned), key);
}

std::int64_t JsonFile::as_count(const json& value, std::string_view what) const {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > kMaxCount) {
    fail(absl::StrCat("'", what, "' holds something other than a whole number from 0 to 2^62"));
  }
  return value.get<std::int64_t>();
}

void JsonFile::require_inside(const std::string& name) const {
  if (!stays_inside(name)) fail(absl::StrCat("it points outside its folder, at '", name, "'"));
}

void JsonFile::fail(std::string_view why) const { fail_damaged(path_, why); }

const json& JsonFile::member(const json& parent, const std::string& key, json::value_t type) const {
  const auto found = parent.find(key);
  if (found == parent.end() || found->type() != type) {
    fail(absl::StrCat("'", key, "' is missing or is no valid ", json(type).type_name()));
  }
  return *found;
}

bool stays_inside(const std::string& name) {
  const std::vector<std::string_view> parts = absl::StrSplit(name, '/');
  return name.find('\0') == std::string::npos && std::ranges::none_of(parts, [](auto part) {
           return part.empty() || part == "." || part == "..";
         });
}

}  // namespace lockstep::internal
