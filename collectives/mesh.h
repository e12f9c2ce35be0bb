#pragma once

#include <string>
#include <vector>

#include <memory>
#include "lockstep/collectives/world.h"

namespace lockstep {

namespace internal {
class Axis;
}  // namespace internal

/// The ranks of a world, arranged in a grid with named dimensions. The last dimension runs over
/// consecutive ranks, which share the fastest links, so put the one with the most traffic there:
/// `Mesh(world, {{"replicate", 2}, {"shard", 8}})`. A plain value: no call communicates, and it
/// does not keep the world alive.
class Mesh {
 public:
  struct Dimension {
    std::string name;
    /// One dimension may have -1, for whatever is left.
    int size = -1;
  };

  /// Throws unless the names differ and the sizes multiply to world.size().
  Mesh(const World& world, std::vector<Dimension> dimensions);

  const std::vector<Dimension>& dimensions() const { return dimensions_; }

  /// A dimension that the mesh lacks counts as one of size 1.
  int size(const std::string& name) const;
  /// This rank's place along a dimension.
  int coordinate(const std::string& name) const;
  /// The ranks that differ from this one in that dimension alone, itself included, by coordinate.
  std::vector<int> ranks(const std::string& name) const;

  /// Those ranks, with their collectives. Throws if the world is gone.
  Group group(const std::string& name) const;

 private:
  friend class internal::Axis;

  int stride(const std::string& name) const;

  std::weak_ptr<internal::Runtime> runtime_;
  int rank_;
  std::vector<Dimension> dimensions_;
};

}  // namespace lockstep
