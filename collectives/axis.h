#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <vector>

#include <optional>
#include <utility>
#include "lockstep/collectives/mesh.h"

namespace lockstep::internal {

// The dimensions of a mesh along which ranks work on one batch, and so form a team.
inline constexpr std::array kTeamDimensions{"pipeline", "context", "tensor"};

// A dimension of a mesh, as any rank sees it.
class Axis {
 public:
  Axis() = default;
  Axis(const Mesh& mesh, const std::string& name)
      : size_(mesh.size(name)), stride_(size_ == 1 ? 1 : mesh.stride(name)) {}

  bool operator==(const Axis&) const = default;

  // This and `inner` as one axis, if that comes straight after it in their mesh.
  std::optional<Axis> joined_with(const Axis& inner) const {
    if (inner.size_ == 1) return *this;
    if (size_ > 1 && stride_ != inner.stride_ * inner.size_) return std::nullopt;
    Axis both = inner;
    both.size_ *= size_;
    return both;
  }

  // The reverse: this as an outer and an inner axis. `inner_size` must divide it.
  std::pair<Axis, Axis> split(int inner_size) const {
    std::pair<Axis, Axis> halves{*this, *this};
    halves.first.size_ /= inner_size;
    halves.first.stride_ *= inner_size;
    halves.second.size_ = inner_size;
    return halves;
  }

  int size() const { return size_; }
  int coordinate(int rank) const { return rank / stride_ % size_; }
  // The rank that differs from `rank` only in having this coordinate.
  int moved(int rank, int to) const { return rank + ((to - coordinate(rank)) * stride_); }

 private:
  int size_ = 1;
  int stride_ = 1;
};

// The ranks that differ from `rank` along these axes alone, the last axis running fastest.
inline std::vector<int> ranks_along(int rank, std::initializer_list<Axis> axes) {
  std::vector<int> ranks{rank};
  for (const Axis& axis : axes) {
    std::vector<int> spread;
    for (const int each : ranks) {
      for (int i = 0; i < axis.size(); ++i) spread.push_back(axis.moved(each, i));
    }
    ranks = spread;
  }
  return ranks;
}

}  // namespace lockstep::internal
