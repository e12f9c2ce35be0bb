#include "lockstep/fsdp/cuts/moves.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/fsdp/libtorch/autograd_bridge.h"
#include "lockstep/fsdp/libtorch/links.h"

namespace lockstep::internal {
namespace {

// Room for a layer's input, and for what LoRA shares between two of its uses.
constexpr std::size_t kMostRemembered = 8;

at::Tensor innermost(const at::Tensor& tensor) {
  const CutTensor* own = CutTensor::of(tensor);
  return own == nullptr ? tensor : innermost(own->part);
}

at::Tensor make_whole_unless(const at::Tensor& tensor, const TeamAxis& axis) {
  return CutTensor::on(axis, tensor) != nullptr ? tensor : make_whole(tensor);
}

auto identity_of(const at::Tensor& tensor) -> decltype(TeamAxis::Shared::identity) {
  if (!tensor.has_storage() || tensor.is_inference()) return {};
  const auto [node, output] = origin_of(tensor);
  return {node, output, tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(),
          tensor._version()};
}

// The parameters' reduce takes the mean over the axis, so a term needs only to be scaled up.
at::Tensor left_to_reduce(const at::Tensor& view, const at::Tensor& parameter,
                          const AxisRef& axis) {
  return linked(view, view, [parameter, axis](const at::Tensor& term) {
    return gradient_is_observed(parameter) ? summed(term, axis, /*is_spare=*/false)
                                           : term.mul(axis->members());
  });
}

// One node starts the sum and another waits for it. Returns a turn that lies between them.
std::uint64_t link_sum(const at::Tensor& whole, const at::Tensor& source, const AxisRef& axis,
                       const std::optional<Cut>& cut) {
  const auto pending = std::make_shared<TeamAxis::Pending>();
  const at::Tensor on_its_way = linked(source, source, [pending, axis](const at::Tensor& sum) {
    axis->finish(std::exchange(*pending, {}));
    return sum;
  });
  const std::uint64_t turn = take_turn();
  link(whole, on_its_way, [pending, axis, cut](const at::Tensor& terms) {
    if (c10::GradMode::is_enabled())
      return cut ? summed_part(terms, axis, *cut, /*is_spare=*/false)
                 : summed(terms, axis, /*is_spare=*/false);
    axis->lately_shared.clear();
    const at::Tensor plain = make_whole(terms);
    *pending = cut ? axis->reduce_scatter(plain, *cut, /*is_spare=*/false)
                   : axis->all_reduce(plain, /*is_spare=*/false);
    return pending->result;
  });
  return turn;
}

}  // namespace

at::Tensor make_whole(const at::Tensor& tensor) {
  const CutTensor* own = CutTensor::of(tensor);
  if (own == nullptr) return tensor;
  at::Tensor part = make_whole(part_of(tensor));
  if (!own->cut) return part;
  return linked(own->axis->all_gather(part, *own->cut, tensor.size(own->cut->dimension)), part,
                [axis = own->axis, cut = *own->cut](const at::Tensor& gradient) {
                  return part_under(make_whole_unless(gradient, *axis), axis, cut);
                });
}

at::Tensor whole_along(const at::Tensor& tensor, const TeamAxis& axis) {
  const CutTensor* own = CutTensor::of(tensor);
  return own != nullptr && own->axis->kind() >= axis.kind() ? make_whole(tensor) : tensor;
}

at::Tensor part_under(const at::Tensor& tensor, const AxisRef& axis, const Cut& cut) {
  if (const CutTensor* own = CutTensor::on(*axis, tensor); own != nullptr && own->cut) {
    if (own->cut == cut) return part_of(tensor);
    const std::int64_t from = own->cut->dimension;
    if (from != cut.dimension)
      return recut(make_whole(part_of(tensor)), axis, *own->cut, tensor.size(from), cut);
  }
  at::Tensor whole = whole_along(tensor, *axis);
  if (const CutTensor* inner = CutTensor::of(whole);
      inner != nullptr && (!inner->cut || inner->cut->dimension == cut.dimension))
    whole = make_whole(whole);
  return linked(cut.part_of(whole.tensor_data(), axis->member(), axis->members()), whole,
                [axis, cut, size = whole.size(cut.dimension)](const at::Tensor& gradient) {
                  return make_whole(wrap(gradient, axis, cut, size));
                });
}

at::Tensor recut(const at::Tensor& part, const AxisRef& axis, const Cut& from, std::int64_t size,
                 const Cut& to) {
  return linked(axis->recut(part, from, size, to), part,
                [axis, from, to, other = part.size(to.dimension)](const at::Tensor& gradient) {
                  return recut(make_whole(gradient), axis, to, other, from);
                });
}

TeamAxis::Shared share(const at::Tensor& tensor, const AxisRef& axis) {
  const CutTensor* own = CutTensor::on(*axis, tensor);
  const std::optional<Cut> cut = own != nullptr ? own->cut : std::nullopt;
  const at::Tensor source = cut ? make_whole(part_of(tensor)) : whole_along(tensor, *axis);
  if (!cut && !is_recorded(source)) return {.identity = {}, .source = {}, .whole = source};
  if (const at::Tensor parameter = cut || !axis->reduced_parameter
                                       ? at::Tensor()
                                       : axis->reduced_parameter(innermost(source));
      parameter.defined()) {
    return {.identity = {}, .source = {}, .whole = left_to_reduce(source, parameter, axis)};
  }
  TeamAxis::Shared made{.identity = identity_of(source), .source = source, .whole = {}};
  std::vector<TeamAxis::Shared>& lately = axis->lately_shared;
  for (const TeamAxis::Shared& each : lately) {
    const bool is_same_view =
        each.source.sizes() == source.sizes() && each.source.strides() == source.strides();
    if (each.identity == made.identity && is_same_view && each.whole.sizes() == tensor.sizes() &&
        each.source.dtype() == source.dtype())
      return each;
  }
  made.whole =
      cut ? axis->all_gather(source, *cut, tensor.size(cut->dimension)) : source.tensor_data();
  if (is_recorded(source)) made.turn = link_sum(made.whole, source, axis, cut);
  if (lately.size() == kMostRemembered) lately.erase(lately.begin());
  // Writes to an inference tensor leave no trace.
  if (source.has_storage() && !source.is_inference()) lately.push_back(made);
  return made;
}

at::Tensor summed(const at::Tensor& terms, const AxisRef& axis, bool is_spare) {
  axis->lately_shared.clear();
  const at::Tensor plain = make_whole(terms);
  return linked(axis->finish(axis->all_reduce(plain, is_spare)), plain,
                [axis](const at::Tensor& gradient) { return shared(gradient, axis); });
}

at::Tensor summed_part(const at::Tensor& terms, const AxisRef& axis, const Cut& cut,
                       bool is_spare) {
  axis->lately_shared.clear();
  const at::Tensor plain = make_whole(terms);
  return linked(axis->finish(axis->reduce_scatter(plain, cut, is_spare)), plain,
                [axis, cut, size = terms.size(cut.dimension)](const at::Tensor& gradient) {
                  return shared(wrap(gradient, axis, cut, size), axis);
                });
}

}  // namespace lockstep::internal
