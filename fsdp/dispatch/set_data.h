// set_data on a sharded parameter. libtorch asks the dispatcher whether the two tensors are
// compatible, and then makes the parameter a shallow copy of the other, the *donor*. So that
// question is answered by writing the donor's values, and making it an alias of the parameter, as
// it would be in plain libtorch.
//
// There, older aliases of the parameter would keep the old values. Here they cannot, so the
// parameter moves to a storage of its own, and using one of them is an error.

#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::internal {

// Collective, as a write is. Throws unless the values can be written as they are.
void prepare_set_data(const at::Tensor& parameter, const at::Tensor& donor);

// Throws if a paged tensor was taken from its parameter before a set_data.
void refuse_outdated(const at::Tensor& tensor);

}  // namespace lockstep::internal
