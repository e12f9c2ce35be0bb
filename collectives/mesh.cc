#include "lockstep/collectives/mesh.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/world_access.h"

namespace lockstep {

Mesh::Mesh(const World& world, std::vector<Dimension> dimensions)
    : runtime_(internal::WorldAccess::watch(world)),
      rank_(world.rank()),
      dimensions_(std::move(dimensions)) {
  const std::string shape = absl::StrJoin(
      dimensions_, ", ",
      [](std::string* out, const Dimension& d) { absl::StrAppend(out, d.name, "=", d.size); });
  const auto refuse = [&](const std::string& why) {
    throw Error(absl::StrCat("the mesh (", shape, ") ", why));
  };
  std::int64_t known = 1;
  Dimension* rest = nullptr;
  for (Dimension& dimension : dimensions_) {
    if (dimension.name.empty() ||
        std::ranges::count(dimensions_, dimension.name, &Dimension::name) > 1) {
      refuse("needs a different name for each dimension");
    }
    if (dimension.size == -1 && rest == nullptr) {
      rest = &dimension;
      continue;
    }
    if (dimension.size < 1) refuse("needs sizes of at least 1; only one may be -1");
    known = std::min<std::int64_t>(known * dimension.size, world.size() + 1);
  }
  if (rest == nullptr ? known != world.size() : world.size() % known != 0) {
    refuse(absl::StrCat("does not divide a world of size ", world.size()));
  }
  if (rest != nullptr) rest->size = world.size() / static_cast<int>(known);
}

int Mesh::size(const std::string& name) const {
  const auto found = std::ranges::find(dimensions_, name, &Dimension::name);
  return found == dimensions_.end() ? 1 : found->size;
}

int Mesh::coordinate(const std::string& name) const { return rank_ / stride(name) % size(name); }

std::vector<int> Mesh::ranks(const std::string& name) const {
  std::vector<int> members;
  for (int i = 0; i < size(name); ++i)
    members.push_back(rank_ + ((i - coordinate(name)) * stride(name)));
  return members;
}

Group Mesh::group(const std::string& name) const {
  std::shared_ptr<internal::Runtime> runtime = runtime_.lock();
  if (!runtime) throw Error("this Mesh's World has been destroyed");
  return internal::WorldAccess::make(std::move(runtime)).group(ranks(name));
}

int Mesh::stride(const std::string& name) const {
  int stride = 1;
  for (auto later = dimensions_.rbegin(); later != dimensions_.rend() && later->name != name;
       ++later) {
    stride *= later->size;
  }
  return stride;
}

}  // namespace lockstep
