#include "lockstep/fsdp/checkpoint/loading/tensor_store.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "lockstep/collectives/error.h"
#include "lockstep/offload/io/file.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {
namespace {

constexpr std::size_t kMostOpenFiles = 32;

// 8-bit floats come with scales, without which they mean nothing.
bool is_plain_float(at::ScalarType dtype) {
  return at::isFloatingType(dtype) && c10::elementSize(dtype) > 1;
}

}  // namespace

TensorStore::TensorStore(std::filesystem::path path, std::vector<StoredTensor> tensors,
                         Values known)
    : path_(std::move(path)), known_(std::move(known)) {
  for (StoredTensor& tensor : tensors) {
    const std::string name = tensor.name;
    tensors_.emplace(name, std::move(tensor));
  }
}

const StoredTensor* TensorStore::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const StoredTensor& TensorStore::require(const std::string& name) const {
  if (const StoredTensor* tensor = find(name)) return *tensor;
  throw Error(c10::str("'", path_.string(), "' does not hold '", name, "'"));
}

const StoredTensor& TensorStore::require(const std::string& name, at::IntArrayRef shape,
                                         at::ScalarType dtype) const {
  const StoredTensor& tensor = require(name);
  require_fit(tensor, shape, dtype);
  return tensor;
}

at::Tensor TensorStore::read_whole(const StoredTensor& tensor, bool transposed) const {
  const at::Tensor whole = read(tensor, {0, tensor.numel()}).view(tensor.shape);
  return transposed ? whole.t() : whole;
}

at::Tensor TensorStore::read(const StoredTensor& tensor, const Range& elements) const {
  at::Tensor values = at::empty({elements.size()}, tensor.dtype);
  read_into(values, tensor, elements.begin);
  return values;
}

void TensorStore::read_into(const at::Tensor& values, const StoredTensor& tensor,
                            std::int64_t first) const {
  if (const auto known = known_.find(tensor.name); known != known_.end()) {
    values.copy_(known->second.view(-1).narrow(0, first, values.numel()));
    return;
  }
  if (!open_.contains(tensor.file)) {
    if (open_.size() == kMostOpenFiles) open_.clear();
    open_.emplace(tensor.file, File::open_to_read(tensor.file));
  }
  open_.at(tensor.file).read(memory_of(values), tensor.offset + (first * values.element_size()));
}

void require_fit(const StoredTensor& tensor, at::IntArrayRef shape, at::ScalarType dtype,
                 bool transposed) {
  const std::string what = c10::str("'", tensor.file.string(), "' holds '", tensor.name, "'");
  std::vector<std::int64_t> stored = tensor.shape;
  if (transposed && stored.size() != 2) throw Error(what + ", which is no matrix to transpose");
  if (transposed) std::ranges::reverse(stored);
  if (at::IntArrayRef(stored) != shape) {
    throw Error(c10::str(what, " with shape ", at::IntArrayRef(stored),
                         transposed ? " once transposed" : "", ", where ", shape, " is needed"));
  }
  if (tensor.dtype != dtype && !(is_plain_float(tensor.dtype) && is_plain_float(dtype))) {
    throw Error(c10::str(what, " as ", tensor.dtype, ", which cannot stand for ", dtype));
  }
}

}  // namespace lockstep::internal
