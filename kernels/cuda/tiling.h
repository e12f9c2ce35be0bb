// Which elements each CUDA thread touches. An array is cut into tiles, one per block. Threads move
// packs of elements, 16 aligned bytes at a time, and take the odd ones at either end singly.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "lockstep/kernels/arithmetic.h"
#include "lockstep/kernels/array.h"

namespace lockstep::internal::kernels::grid {

inline constexpr int kBlockThreads = 256;
inline constexpr std::size_t kAccessBytes = 16;
// One access's worth of the narrowest type.
inline constexpr int kPackElements = 8;
inline constexpr int64_t kTileElements = int64_t{4} * kBlockThreads * kPackElements;

template <int N>
using Width = std::integral_constant<int, N>;

template <typename T, int N>
struct alignas(std::min(kAccessBytes, sizeof(T) * N)) Pack {
  std::array<T, N> values;

  LOCKSTEP_HOST_DEVICE T& operator[](int i) { return values[i]; }
};

template <typename T, int N>
LOCKSTEP_HOST_DEVICE Pack<T, N> load(const T* from, Width<N> /*width*/) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <typename T, int N>
LOCKSTEP_HOST_DEVICE void store(T* to, const Pack<T, N>& pack) {
#ifdef __CUDA_ARCH__
  // Left to itself, nvcc stores some packs one value at a time.
  if constexpr (N == kPackElements) {
    constexpr int kWords = sizeof(pack) / sizeof(uint4);
    const auto words = std::bit_cast<std::array<uint4, kWords>>(pack);
    for (int i = 0; i < kWords; ++i) __stwb(reinterpret_cast<uint4*>(to) + i, words[i]);
    return;
  }
#endif
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// Null for an array that is left out.
struct Address {
  const void* data;
  std::size_t element_bytes;
};

template <typename Void>
Address address_of(const BasicArray<Void>& array) {
  const std::size_t bytes = array.dtype == Dtype::kFloat ? 4 : 2;
  return {array.data, array.dtype == Dtype::kDouble ? 8 : bytes};
}

inline bool is_aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % kAccessBytes == 0;
}

// The indices of some equally long arrays that are walked together.
class Tiling {
 public:
  Tiling() = default;
  Tiling(int64_t count, std::initializer_list<Address> arrays) : count_(count) {
    for (int head = 0; head < kPackElements && head <= count && !packed_; ++head) {
      packed_ = std::all_of(arrays.begin(), arrays.end(), [head](const Address& array) {
        const auto start = reinterpret_cast<std::uintptr_t>(array.data);
        return start == 0 || (start + head * array.element_bytes) % kAccessBytes == 0;
      });
      if (packed_) head_ = head;
    }
  }

  // At least one, even with no elements.
  LOCKSTEP_HOST_DEVICE int64_t tiles() const {
    return std::max<int64_t>(1, (count_ - head_ + kTileElements - 1) / kTileElements);
  }

  // Calls visit(index, Width<N>()) for each run of N elements that is this thread's.
  template <typename Visit>
  LOCKSTEP_HOST_DEVICE void walk(int64_t tile, int thread, const Visit& visit) const {
    const int64_t begin = head_ + tile * kTileElements;
    const int64_t end = std::min(count_, begin + kTileElements);
    const int64_t tail = packed_ ? end - (end - begin) % kPackElements : begin;
    if (tile == 0 && thread < head_) visit(int64_t{thread}, Width<1>());
    for (int64_t i = begin + thread * kPackElements; i < tail; i += kBlockThreads * kPackElements) {
      visit(i, Width<kPackElements>());
    }
    for (int64_t i = tail + thread; i < end; i += kBlockThreads) visit(i, Width<1>());
  }

 private:
  int64_t count_ = 0;
  int head_ = 0;         // Elements before the first index at which every array is aligned.
  bool packed_ = false;  // Whether there is such an index.
};

// Several slices, each with a `tiling`, for one launch. They travel as the kernel's argument, so
// nothing has to be copied to the device first.
template <typename Slice>
class Batch {
 public:
  // A kernel's arguments may take 4 KiB.
  static constexpr int kCapacity = 3840 / (sizeof(Slice) + sizeof(int64_t));

  struct Place {
    int slice;
    int64_t tile;
  };

  void add(const Slice& slice) {
    slices_[size_] = slice;
    first_block_[size_ + 1] = first_block_[size_] + slice.tiling.tiles();
    ++size_;
  }

  LOCKSTEP_HOST_DEVICE int size() const { return size_; }
  LOCKSTEP_HOST_DEVICE int64_t blocks() const { return first_block_[size_]; }
  LOCKSTEP_HOST_DEVICE const Slice& operator[](int index) const { return slices_[index]; }

  LOCKSTEP_HOST_DEVICE Place locate(int64_t block) const {
    int low = 0;
    for (int high = size_; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_block_[middle] <= block ? low : high) = middle;
    }
    return {low, block - first_block_[low]};
  }

 private:
  int size_ = 0;
  std::array<int64_t, kCapacity + 1> first_block_{};
  std::array<Slice, kCapacity> slices_{};
};

}  // namespace lockstep::internal::kernels::grid
