#include "lockstep/fsdp/cuts/own_randomness.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <mutex>

namespace lockstep::internal {

std::uint64_t OwnRandomness::draw_seed() {
  at::Generator generator = at::globalContext().defaultGenerator(c10::kCPU);
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

OwnRandomness::OwnRandomness(const TeamAxis& axis, c10::Device device, std::uint64_t seed) {
  // The CPU's is always among them, as a nested scope draws its seed from that.
  std::vector<c10::Device> devices{c10::kCPU};
  if (!device.is_cpu()) devices.push_back(device);
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  for (const c10::Device each : devices) {
    at::Generator generator = at::globalContext().defaultGenerator(each);
    const std::scoped_lock lock(generator.mutex());
    states_.emplace_back(generator, generator.get_state());
    generator.set_current_seed(seed + (kGoldenRatio * axis.member()));
  }
}

OwnRandomness::~OwnRandomness() {
  for (auto& [generator, state] : states_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

}  // namespace lockstep::internal
