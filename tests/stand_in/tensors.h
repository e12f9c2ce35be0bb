// The stand-in's memory, and the ways from its tensors to their values.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>

#include <span>
#include <string_view>

namespace lockstep::stand_in {

c10::Allocator& device_allocator();
c10::Allocator& pinned_allocator();
at::Generator& device_generator();

// From a tensor's first byte to its last, on the host or on the device.
std::span<char> bytes_of(const at::Tensor& tensor);

// The same memory as a CPU tensor, with the use noted. `user` must outlive the process's tensors.
// An empty tensor gives one that can be resized, and one that is not on the device gives itself.
at::Tensor use(const at::Tensor& tensor, bool writes, std::string_view user);

// A copy of a CPU tensor on the current GPU, as the result of the work that has been launched.
at::Tensor result_on_device(const at::Tensor& tensor, std::string_view user);

}  // namespace lockstep::stand_in
