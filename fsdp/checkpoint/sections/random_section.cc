#include "lockstep/fsdp/checkpoint/sections/random_section.h"

#include <ATen/Context.h>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::internal {
namespace {

std::map<std::string, at::Generator> generators_of(c10::Device device) {
  std::map<std::string, at::Generator> generators;
  for (const c10::Device each : {c10::Device(c10::kCPU), device}) {
    generators.emplace("random/" + c10::DeviceTypeName(each.type(), /*lower_case=*/true),
                       at::globalContext().defaultGenerator(each));
  }
  return generators;
}

}  // namespace

Section random_section(int rank, c10::Device device) {
  const auto collect = [device](Contents& contents) {
    for (auto& [name, generator] : generators_of(device)) {
      const std::scoped_lock lock(generator.mutex());
      contents.per_rank.push_back({name, generator.get_state()});
    }
  };
  // A rank or a device that the checkpoint does not know keeps its own state.
  const auto prepare = [rank, device](const OpenCheckpoint& open) -> Section::Restore {
    std::vector<std::pair<at::Generator, at::Tensor>> states;
    for (const auto& [name, generator] : generators_of(device)) {
      const StoredTensor* stored = open.store.find(rank_name(rank, name));
      if (stored == nullptr) continue;
      states.emplace_back(generator, open.store.read_whole(*stored));
      generator.clone().set_state(states.back().second);  // Throws if it is none.
    }
    return [states]() mutable {
      for (auto& [generator, state] : states) {
        const std::scoped_lock lock(generator.mutex());
        generator.set_state(state);
      }
    };
  };
  return {collect, prepare};
}

}  // namespace lockstep::internal
