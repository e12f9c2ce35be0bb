#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/fsdp/checkpoint/format/safetensors.h"
#include "lockstep/fsdp/layout.h"

namespace lockstep::internal {

// Tensors in files, by name. Errors name the file.
class TensorStore {
 public:
  TensorStore(std::filesystem::path path, std::vector<StoredTensor> tensors);
  virtual ~TensorStore() = default;

  const std::filesystem::path& path() const { return path_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  // Null if there is none.
  const StoredTensor* find(const std::string& name) const;
  const StoredTensor& require(const std::string& name) const;
  // The same, for one that must fill a tensor of this shape and dtype.
  const StoredTensor& require(const std::string& name, at::IntArrayRef shape,
                              at::ScalarType dtype) const;

  // Onto the host, in the stored dtype.
  at::Tensor read_whole(const StoredTensor& tensor, bool transposed = false) const;
  // Fills `owned` with those of a parameter's elements that lie in `held`, a range of its flat.
  void read_owned(const StoredTensor& tensor, bool transposed, const Parameter& parameter,
                  const Range& held, const Slab& owned, Offloader& offloader) const;

 protected:
  // Elements in row-major order.
  virtual at::Tensor read(const StoredTensor& tensor, const Range& elements) const;
  // If not, all ranks must read the same tensors, whole and in the same order.
  virtual bool reads_alone() const { return true; }

 private:
  std::filesystem::path path_;
  std::map<std::string, StoredTensor> tensors_;
};

// Checks one of `shares` parts of a checkpoint's bytes, and lists all of its tensors.
std::vector<StoredTensor> check_and_list(const std::filesystem::path& folder,
                                         const Manifest& manifest, int share, int shares);

// Throws unless the shapes are equal, and the dtypes are too or are both of plain floating point.
void require_fit(const StoredTensor& tensor, at::IntArrayRef shape, at::ScalarType dtype,
                 bool transposed = false);

}  // namespace lockstep::internal
