#include "lockstep/fsdp/experts/order_form.h"

#include <algorithm>
#include <iterator>
#include <string>

#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

template <typename Form, typename Use>
auto with_fields(Form& form, const Use& use) {
  return use(form.requesters, form.kind.width, form.kind.dtype, form.kind.autocast,
             form.kind.trains, form.has_other_kinds, form.records, form.reduces,
             form.reduces_replicas, form.wanted, form.alive);
}

std::string encoded(const OrderForm& form) {
  return with_fields(form, [](const auto&... fields) { return encode(fields...); });
}

OrderForm decoded(std::string_view bytes) {
  OrderForm form;
  with_fields(form, [&](auto&... fields) { WireReader(bytes).read(fields...); });
  return form;
}

std::vector<std::int64_t> united(const std::vector<std::int64_t>& a,
                                 const std::vector<std::int64_t>& b) {
  std::vector<std::int64_t> both;
  std::ranges::set_union(a, b, std::back_inserter(both));
  return both;
}

std::string merged(std::string_view first, std::string_view second) {
  const OrderForm a = decoded(first);
  const OrderForm b = decoded(second);
  return encoded({.requesters = a.requesters + b.requesters,
                  .kind = a.requesters > 0 ? a.kind : b.kind,
                  .has_other_kinds = a.has_other_kinds || b.has_other_kinds ||
                                     (a.requesters > 0 && b.requesters > 0 && a.kind != b.kind),
                  .records = a.records || b.records,
                  .reduces = a.reduces || b.reduces,
                  .reduces_replicas = a.reduces_replicas || b.reduces_replicas,
                  .wanted = united(a.wanted, b.wanted),
                  .alive = united(a.alive, b.alive)});
}

}  // namespace

OrderForm merge_orders(Channel& channel, const OrderForm& mine) {
  return decoded(channel.fold(encoded(mine), merged, "an Experts layer"));
}

}  // namespace lockstep::internal
