// Raw memory with its dtype, for code that has no libtorch.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lockstep/kernels/arithmetic.h"

namespace lockstep::internal::kernels {

enum class Dtype : uint8_t { kDouble, kFloat, kBFloat16, kHalf };

// Calls `use` with a value of the type. All threads of a block take the same branch.
template <typename Use>
LOCKSTEP_HOST_DEVICE void with_type(Dtype dtype, const Use& use) {
  if (dtype == Dtype::kDouble) use(double());
  if (dtype == Dtype::kFloat) use(float());
  if (dtype == Dtype::kBFloat16) use(BFloat16());
  if (dtype == Dtype::kHalf) use(Half());
}

template <typename Void>
struct BasicArray {
  Void* data = nullptr;
  Dtype dtype = Dtype::kFloat;

  template <typename T>
  LOCKSTEP_HOST_DEVICE auto* as() const {
    return static_cast<std::conditional_t<std::is_const_v<Void>, const T, T>*>(data);
  }

  // Calls `use` with a pointer of the right type.
  template <typename Use>
  LOCKSTEP_HOST_DEVICE void visit(const Use& use) const {
    with_type(dtype, [&](auto type) { use(as<decltype(type)>()); });
  }
};
using Array = BasicArray<void>;
using ConstArray = BasicArray<const void>;

}  // namespace lockstep::internal::kernels
