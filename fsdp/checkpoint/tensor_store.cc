#include "lockstep/fsdp/checkpoint/tensor_store.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/offload/io/file.h"

namespace lockstep::internal {
namespace {

constexpr std::int64_t kPieceElements = 4 << 20;

// 8-bit floats come with scales, without which they mean nothing.
bool is_plain_float(at::ScalarType dtype) {
  return at::isFloatingType(dtype) && c10::elementSize(dtype) > 1;
}

}  // namespace

TensorStore::TensorStore(std::filesystem::path path, std::vector<StoredTensor> tensors)
    : path_(std::move(path)) {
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

void TensorStore::read_owned(const StoredTensor& tensor, bool transposed,
                             const Parameter& parameter, const Range& held, const Slab& owned,
                             Offloader& offloader) const {
  const Range wanted = parameter.range.within(held);
  if (reads_alone() && wanted.size() == 0) return;
  if (!reads_alone() || transposed || !parameter.tensor.is_contiguous()) {
    const at::Tensor elements = at::empty({tensor.numel()}, tensor.dtype);
    parameter.shaped(elements).copy_(read_whole(tensor, transposed));
    offloader.store(Stream::kCompute, owned,
                    wanted.view(elements, parameter.range).to(owned.dtype()));
    return;
  }
  const std::int64_t first = wanted.begin - parameter.range.begin;
  for (std::int64_t done = 0; done < wanted.size(); done += kPieceElements) {
    const std::int64_t count = std::min(kPieceElements, wanted.size() - done);
    offloader.store(Stream::kCompute, owned.narrow(done, count),
                    read(tensor, {first + done, first + done + count}).to(owned.dtype()));
  }
}

at::Tensor TensorStore::read(const StoredTensor& tensor, const Range& elements) const {
  at::Tensor values = at::empty({elements.size()}, tensor.dtype);
  File::open_to_read(tensor.file)
      .read(memory_of(values), tensor.offset + (elements.begin * values.element_size()));
  return values;
}

std::vector<StoredTensor> check_and_list(const std::filesystem::path& folder,
                                         const Manifest& manifest, int share, int shares) {
  BlockChecker checker(share, shares);
  std::vector<StoredTensor> tensors;
  for (const auto& [name, record] : manifest.files) {
    checker.check(folder / name, record);
    if (!name.ends_with(".safetensors")) continue;
    std::ranges::move(read_safetensors_header(folder / name), std::back_inserter(tensors));
  }
  return tensors;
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
