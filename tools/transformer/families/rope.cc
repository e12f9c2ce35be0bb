#include <cmath>
#include <string>
#include <utility>

#include "lockstep/tools/transformer/fail.h"
#include "lockstep/tools/transformer/families/relatives.h"

namespace transformer {
namespace {

double needed(ConfigJson& section, std::string_view name) {
  const std::optional<double> value = section.positive(name);
  if (!value) fail(section.path(), ": ", name, " is missing");
  return *value;
}

void read_llama3(ConfigJson& section, RopeConfig& rope) {
  rope.stretch = RopeConfig::Stretch::kLlama3;
  rope.slow_turns = needed(section, "low_freq_factor");
  rope.fast_turns = needed(section, "high_freq_factor");
  if (rope.fast_turns <= rope.slow_turns)
    fail(section.path(), ": high_freq_factor must exceed low_freq_factor");
}

void read_yarn(ConfigJson& section, RopeConfig& rope) {
  const auto if_set = [&](std::string_view name) {
    return section.take_null(name) ? std::nullopt : section.positive(name);
  };
  rope.stretch = RopeConfig::Stretch::kYarn;
  rope.slow_turns = if_set("beta_slow").value_or(1);
  rope.fast_turns = if_set("beta_fast").value_or(32);
  if (rope.fast_turns < rope.slow_turns || rope.theta <= 1)
    fail(section.path(), ": beta_fast must be at least beta_slow, and rope_theta above 1");
  rope.truncate = section.flag("truncate").value_or(true);
  const auto length = [&](double weight) {
    return rope.factor <= 1 ? 1 : (0.1 * weight * std::log(rope.factor)) + 1;
  };
  const std::optional<double> above = if_set("mscale");
  const std::optional<double> below = if_set("mscale_all_dim");
  rope.attention_factor =
      if_set("attention_factor")
          .value_or(above && below ? length(*above) / length(*below) : length(1));
  section.ignore({"finetuned"});
}

}  // namespace

// transformers 5 has all of it in rope_parameters. Before, theta stood beside rope_scaling.
RopeConfig read_rope(ConfigJson& json, const LlamaConfig& config) {
  const double theta = json.positive("rope_theta").value_or(config.rope.theta);
  std::optional<ConfigJson> section = json.section("rope_scaling");
  if (std::optional<ConfigJson> newer = json.section("rope_parameters")) {
    if (section && section->unread() != newer->unread())
      fail(json.path(), ": rope_scaling and rope_parameters disagree");
    section = std::move(newer);
  }
  return section ? read_rope_section(*section, theta, config) : RopeConfig{.theta = theta};
}

RopeConfig read_rope_section(ConfigJson& section, double default_theta, const LlamaConfig& config) {
  RopeConfig rope{.theta = section.positive("rope_theta").value_or(default_theta)};
  const std::string type =
      section.choice({"rope_type", "type"}, {"default", "linear", "llama3", "yarn"})
          .value_or("default");
  if (type != "default") rope.factor = needed(section, "factor");
  if (type == "llama3" || type == "yarn") {
    rope.original_positions =
        section.size({"original_max_position_embeddings"}).value_or(config.max_position_embeddings);
  }
  if (type == "llama3") read_llama3(section, rope);
  if (type == "yarn") read_yarn(section, rope);
  section.refuse_unread();
  return rope;
}

}  // namespace transformer
