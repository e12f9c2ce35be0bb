// What the fused operators share. Each is an operator of libtorch's dispatcher, and so is the part
// of its backward that reads saved tensors: that is how sharded ones come to be gathered.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>

#include <initializer_list>
#include <utility>

#include "lockstep/collectives/error.h"

namespace lockstep::internal {

// Checks one operator's arguments.
class Requirements {
 public:
  explicit Requirements(const char* name) : name_(name) {}

  template <typename... Parts>
  void operator()(bool holds, const Parts&... need) const {
    if (!holds) throw Error(c10::str("lockstep::", name_, " needs ", need...));
  }

  // They are defined, dense, of a dtype that has kernels, and on one device that has.
  void floating(std::initializer_list<std::pair<const char*, const at::Tensor&>> tensors) const {
    for (const auto& [name, tensor] : tensors) {
      (*this)(tensor.defined() && tensor.layout() == at::kStrided, "a dense tensor for ", name);
      const at::ScalarType dtype = tensor.scalar_type();
      (*this)(dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 ||
                  dtype == at::kHalf,
              "float, double, bf16 or fp16 for ", name, ", not ", dtype);
      const c10::Device device = tensors.begin()->second.device();
      (*this)(tensor.device() == device, name, " on ", device, ", not on ", tensor.device());
      (*this)(device.is_cpu() || device.is_cuda(), "the CPU or CUDA, not ", device);
    }
  }

  // For backward, where grad mode is on only with create_graph.
  void first_derivative() const {
    (*this)(!c10::GradMode::is_enabled(), "a backward without create_graph");
  }

 private:
  const char* name_;
};

// Calls the operator that was registered with `kFunction`.
template <auto& kFunction, typename... Arguments>
auto dispatch(const char* name, const Arguments&... arguments) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(name, "")
                             .template typed<std::remove_reference_t<decltype(kFunction)>>();
  return op.call(arguments...);
}

}  // namespace lockstep::internal
