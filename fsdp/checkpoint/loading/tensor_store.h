#pragma once

#include <ATen/core/Tensor.h>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "lockstep/fsdp/checkpoint/format/safetensors.h"
#include "lockstep/fsdp/layout/part.h"
#include "lockstep/offload/io/file.h"

namespace lockstep::internal {

// Tensors in files, by name. Every rank has the whole list, but opens a file only to read from it.
// Errors name the file.
class TensorStore {
 public:
  using Values = std::map<std::string, at::Tensor>;

  // `known` are those that this rank has in memory, contiguous.
  TensorStore(std::filesystem::path path, std::vector<StoredTensor> tensors, Values known = {});

  // That of an archive, whose tensors no other rank can read.
  void leave_to_rank_zero() { is_rank_zeros_ = true; }
  bool is_rank_zeros() const { return is_rank_zeros_; }

  const std::filesystem::path& path() const { return path_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }

  // Null if there is none.
  const StoredTensor* find(const std::string& name) const;
  const StoredTensor& require(const std::string& name) const;
  // The same, for one that must fill a tensor of this shape and dtype.
  const StoredTensor& require(const std::string& name, at::IntArrayRef shape,
                              at::ScalarType dtype) const;

  // Onto the host, in the stored dtype. Elements are counted in row-major order.
  at::Tensor read_whole(const StoredTensor& tensor, bool transposed = false) const;
  at::Tensor read(const StoredTensor& tensor, const Range& elements) const;
  void read_into(const at::Tensor& values, const StoredTensor& tensor, std::int64_t first) const;

 private:
  std::filesystem::path path_;
  std::map<std::string, StoredTensor> tensors_;
  Values known_;
  bool is_rank_zeros_ = false;
  mutable std::map<std::filesystem::path, File> open_;
};

// Throws unless the shapes are equal, and the dtypes are too or are both of plain floating point.
void require_fit(const StoredTensor& tensor, at::IntArrayRef shape, at::ScalarType dtype,
                 bool transposed = false);

}  // namespace lockstep::internal
