#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <utility>

#include "lockstep/offload/io/swap_file.h"

namespace lockstep::internal {

// Where bytes live. Without a GPU the first two are both host memory, but are treated as apart.
enum class Tier : std::uint8_t { kDevice, kHost, kFile };

// A one-dimensional array on any tier. Like a tensor, it is a handle. An Offloader reaches its
// values.
class Slab {
 public:
  Slab() = default;
  Slab(at::Tensor memory, Tier tier)
      : tier_(tier),
        dtype_(memory.scalar_type()),
        numel_(memory.numel()),
        tensor_(std::move(memory)) {}
  // `token` stands for the extent in the stream-order checker.
  Slab(std::shared_ptr<const SwapFile::Extent> extent, at::Tensor token, std::int64_t numel,
       at::ScalarType dtype)
      : tier_(Tier::kFile),
        dtype_(dtype),
        numel_(numel),
        tensor_(std::move(token)),
        offset_(extent->offset),
        extent_(std::move(extent)) {}

  bool defined() const { return tensor_.defined(); }
  Tier tier() const { return tier_; }
  at::ScalarType dtype() const { return dtype_; }
  std::int64_t numel() const { return numel_; }
  std::int64_t element_size() const { return static_cast<std::int64_t>(c10::elementSize(dtype_)); }
  std::int64_t bytes() const { return numel_ * element_size(); }

  Slab narrow(std::int64_t begin, std::int64_t count) const {
    Slab part = *this;
    part.numel_ = count;
    part.offset_ += begin * element_size();
    if (tier_ != Tier::kFile) part.tensor_ = tensor_.narrow(0, begin, count);
    return part;
  }

  const at::Tensor& memory() const {
    TORCH_INTERNAL_ASSERT(tier_ != Tier::kFile);
    return tensor_;
  }
  // What to list in a task's Uses.
  const at::Tensor& use() const { return tensor_; }

  // On Tier::kFile.
  const SwapFile& file() const { return *extent_->file; }
  std::int64_t file_offset() const { return offset_; }

 private:
  Tier tier_ = Tier::kDevice;
  at::ScalarType dtype_ = at::kByte;
  std::int64_t numel_ = 0;
  at::Tensor tensor_;
  std::int64_t offset_ = 0;
  std::shared_ptr<const SwapFile::Extent> extent_;
};

}  // namespace lockstep::internal
