#include "lockstep/fsdp/cuts/aliases.h"

#include <algorithm>

#include "lockstep/fsdp/cuts/moves.h"

namespace lockstep::internal {
namespace {

Aliases& aliases_of(const at::Tensor& tensor) {
  std::shared_ptr<Aliases>& aliases = CutTensor::of(tensor)->aliases;
  if (!aliases) {
    aliases = std::make_shared<Aliases>();
    aliases->tensors.emplace_back(tensor.getIntrusivePtr());
  }
  return *aliases;
}

}  // namespace

void note_view(const at::Tensor& view, const at::Tensor& base) {
  Aliases& aliases = aliases_of(base);
  CutTensor::of(view)->aliases = CutTensor::of(base)->aliases;
  if (aliases.tensors.size() == aliases.tensors.capacity())
    std::erase_if(aliases.tensors, [](const auto& each) { return each.expired(); });
  aliases.tensors.emplace_back(view.getIntrusivePtr());
}

std::shared_ptr<Mirror> make_mirror(const at::Tensor& base) {
  at::Tensor whole = make_whole(base);
  if (!base.is_contiguous() && std::ranges::count(base.strides(), 0) == 0)
    whole = whole.new_empty_strided(base.sizes(), base.strides()).copy_(whole);
  auto mirror = std::make_shared<Mirror>(Mirror{base, whole});
  std::vector<std::weak_ptr<Mirror>>& mirrors = aliases_of(base).mirrors;
  std::erase_if(mirrors, [](const auto& each) { return each.expired(); });
  mirrors.push_back(mirror);
  return mirror;
}

void spread_write(const at::Tensor& written) {
  const CutTensor& own = *CutTensor::of(written);
  if (own.mirror) {
    const CutTensor& base = *CutTensor::of(own.mirror->base);
    part_of(own.mirror->base).copy_(part_under(own.mirror->whole, base.axis, *base.cut));
  }
  follow_part(written);
  if (!own.aliases) return;
  for (const std::weak_ptr<Mirror>& each : own.aliases->mirrors) {
    const std::shared_ptr<Mirror> mirror = each.lock();
    if (mirror && mirror != own.mirror) mirror->whole.copy_(make_whole(mirror->base));
  }
  for (const auto& each : own.aliases->tensors) {
    const at::Tensor alias(each.lock());
    if (!alias.defined() || alias.is_same(written)) continue;
    try {
      follow_part(alias);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
      // libtorch allows no more use of such a view, as one of a chunk(), and says so if it comes to
      // that.
    }
  }
}

}  // namespace lockstep::internal
