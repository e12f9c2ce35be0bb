#include "lockstep/fsdp/recomputation/ambience.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <algorithm>
#include <mutex>
#include <utility>

#include "lockstep/fsdp/libtorch/tensor_arguments.h"
#include "lockstep/fsdp/libtorch/unobserved.h"

namespace lockstep::internal {

Ambience::Ambience() {
  for (const c10::DeviceType device : {c10::kCPU, c10::kCUDA}) {
    autocasts_.push_back({device, at::autocast::is_autocast_enabled(device),
                          at::autocast::get_autocast_dtype(device)});
  }
  watch(c10::Device(c10::kCPU));
}

void Ambience::watch(std::span<const c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator() && argument.toGenerator().defined()) watch(argument.toGenerator());
    if (argument.isDevice()) watch(argument.toDevice());
    for_each_tensor(argument, [this](const at::Tensor& tensor) { watch(tensor.device()); });
  }
}

Ambience Ambience::now() const {
  Ambience current;
  for (const Random& random : randoms_) current.watch(random.generator);
  return current;
}

void Ambience::restore_generators() const {
  const Unobserved own_work;
  for (Random random : randoms_) {
    const std::scoped_lock lock(random.generator.mutex());
    random.generator.set_state(random.state);
  }
}

void Ambience::restore() const {
  restore_generators();
  for (const auto& [device, is_enabled, dtype] : autocasts_) {
    at::autocast::set_autocast_enabled(device, is_enabled);
    at::autocast::set_autocast_dtype(device, dtype);
  }
}

void Ambience::watch(c10::Device device) {
  if (device.is_meta() || std::ranges::count(devices_, device) > 0) return;
  devices_.push_back(device);
  watch(at::globalContext().defaultGenerator(device));
}

void Ambience::watch(at::Generator generator) {
  if (std::ranges::count(randoms_, generator, &Random::generator) > 0) return;
  const Unobserved own_work;
  const std::scoped_lock lock(generator.mutex());
  randoms_.push_back({generator, generator.get_state()});
}

}  // namespace lockstep::internal
