#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <span>
#include <vector>

namespace lockstep::internal {

// What decides a function's results besides its inputs: autocast's settings, and the states of the
// random generators that it has been seen to use.
class Ambience {
 public:
  // As it is now, with the CPU's generator.
  Ambience();

  // Before an operator runs: adds the generators that it is given, and those of its devices.
  void watch(std::span<const c10::IValue> arguments);

  // That of the same generators, as it is now.
  Ambience now() const;
  void restore_generators() const;
  void restore() const;

 private:
  struct Autocast {
    c10::DeviceType device;
    bool is_enabled;
    at::ScalarType dtype;
  };

  struct Random {
    at::Generator generator;
    at::Tensor state;
  };

  void watch(c10::Device device);
  void watch(at::Generator generator);

  std::vector<Autocast> autocasts_;
  std::vector<c10::Device> devices_;
  std::vector<Random> randoms_;
};

}  // namespace lockstep::internal
