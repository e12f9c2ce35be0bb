// Usage: dump_layer tensorwise|rowwise float32|bfloat16 OUTPUT
//
// Runs a sharded nn::Linear in FP8, and writes what it was given and what it gave, for torch.load.

#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>
#include <exception>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "lockstep/lockstep.h"

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv, argv + argc);
  TORCH_CHECK(argc == 4, "usage: dump_layer tensorwise|rowwise float32|bfloat16 OUTPUT");
  const auto scaling =
      arguments[1] == "rowwise" ? lockstep::Fp8Scaling::kPerRow : lockstep::Fp8Scaling::kPerTensor;
  const at::ScalarType dtype = arguments[2] == "float32" ? at::kFloat : at::kBFloat16;
  const lockstep::World world = lockstep::init(lockstep::InitOptions().device_type(c10::kCPU));
  torch::manual_seed(1);
  torch::nn::Linear layer(torch::nn::LinearOptions(96, 80).bias(false));
  const auto policy = lockstep::MixedPrecisionPolicy().param_dtype(dtype).fp8(
      lockstep::Fp8Options().scaling(scaling));
  const auto sharded =
      lockstep::fully_shard(*layer, world, lockstep::ShardOptions().mixed_precision(policy));
  const at::Tensor input = torch::randn({2, 24, 96}).pow(3).to(dtype).requires_grad_();
  const at::Tensor gradient = torch::randn({2, 24, 80}).pow(3).to(dtype);
  const at::Tensor output = layer(input);
  output.backward(gradient);
  const at::Tensor weight = sharded.full_parameter(layer->weight);
  const std::vector<char> bytes = torch::jit::pickle_save(
      c10::ivalue::Tuple::create({weight, input.detach(), gradient, output.detach(), input.grad(),
                                  sharded.full_gradient(layer->weight)}));
  return world.rank() > 0 ||
                 std::ofstream(argv[3], std::ios::binary).write(bytes.data(), std::ssize(bytes))
             ? 0
             : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
