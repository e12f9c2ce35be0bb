#include "lockstep/examples/transformer/run/run_record.h"

#include "absl/strings/escaping.h"
#include "lockstep/fsdp/checkpoint/checkpointer.h"
#include "lockstep/tools/transformer/fail.h"
#include "nlohmann/json.hpp"

namespace transformer {

RunRecord RunRecord::parse(const std::string& text) {
  const auto json = nlohmann::json::parse(text);
  RunRecord record{.position = {json.at("step"), {json.at("epoch"), json.at("taken").get<Taken>()}},
                   .data_order = json.at("data"),
                   .model = json.at("model"),
                   .flags = json.value("flags", RunFlags()),
                   .is_merged = json.value("merged", false),
                   .has_frozen = json.value("frozen", true)};
  absl::CUnescape(json.value("base_folder", ""), &record.base_folder);
  if (json.contains("content")) record.data_content = json["content"].get<std::uint64_t>();
  if (json.contains("base")) record.base = json["base"].get<std::uint64_t>();
  for (auto& [name, value] : record.flags) absl::CUnescape(std::string(value), &value);
  return record;
}

RunRecord RunRecord::read(const std::filesystem::path& checkpoint) {
  const std::optional<std::string> text = lockstep::read_shared(checkpoint, kName);
  if (!text) fail("'", checkpoint.string(), "' was not saved by the trainer");
  return parse(*text);
}

std::string RunRecord::id() const {
  return absl::StrCat(position.step, "-", data_order, "-", data_content.value_or(0), "-",
                      base.value_or(0));
}

std::string RunRecord::text() const {
  nlohmann::json json = {{"step", position.step},
                         {"epoch", position.data.epoch},
                         {"taken", position.data.taken},
                         {"data", data_order},
                         {"model", model},
                         {"merged", is_merged},
                         {"frozen", has_frozen}};
  if (data_content) json["content"] = *data_content;
  if (base) json["base"] = *base;
  // A path need not be UTF-8, as JSON must.
  json["base_folder"] = absl::CEscape(base_folder);
  for (const auto& [name, value] : flags) json["flags"][name] = absl::CEscape(value);
  return json.dump();
}

}  // namespace transformer
