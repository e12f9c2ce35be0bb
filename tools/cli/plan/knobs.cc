#include "lockstep/tools/cli/plan/knobs.h"

#include <type_traits>

#include "absl/strings/str_cat.h"

namespace lockstep::internal::cli {
namespace {

struct Access {
  std::string_view flag;
  int (*get)(const Recipe&);
  void (*set)(Recipe&, int);
};

template <auto kField>
constexpr Access access(std::string_view flag) {
  return {flag, [](const Recipe& recipe) { return static_cast<int>(recipe.*kField); },
          [](Recipe& recipe, int value) {
            recipe.*kField = static_cast<std::remove_reference_t<decltype(recipe.*kField)>>(value);
          }};
}

constexpr std::array<Access, kKnobCount> kKnobs{access<&Recipe::stages>("--pipeline_parallel"),
                                                access<&Recipe::context>("--context_parallel"),
                                                access<&Recipe::tensor>("--tensor_parallel"),
                                                access<&Recipe::strategy>("--strategy"),
                                                access<&Recipe::replicas>("--replicas"),
                                                access<&Recipe::expert_ranks>("--expert_parallel"),
                                                access<&Recipe::schedule>("--pipeline_schedule"),
                                                access<&Recipe::recompute>("--recompute"),
                                                access<&Recipe::offload>("--offload"),
                                                access<&Recipe::batch_size>("--batch_size")};

}  // namespace

std::string_view flag_of(Knob knob) { return kKnobs.at(knob).flag; }

std::vector<std::string> names_of(Knob knob) {
  if (knob == kStrategy) return {"ddp", "zero1", "zero2", "zero3"};
  if (knob == kSchedule) return {"1f1b", "interleaved", "zero_bubble", "gpipe"};
  if (knob == kRecompute) return {"false", "true"};
  if (knob == kOffload) return {"none", "cpu", "nvme"};
  return {};
}

std::string setting(Knob knob, int value) {
  const std::vector<std::string> names = names_of(knob);
  return absl::StrCat(flag_of(knob), "=", names.empty() ? absl::StrCat(value) : names.at(value));
}

int value_of(const Recipe& recipe, Knob knob) { return kKnobs.at(knob).get(recipe); }
void set(Recipe& recipe, Knob knob, int value) { kKnobs.at(knob).set(recipe, value); }

}  // namespace lockstep::internal::cli
