#include "lockstep/fsdp/cuts/rules/ring.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/cuts/own_randomness.h"
#include "lockstep/fsdp/libtorch/links.h"

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;

constexpr std::int64_t kCpuBlock = 256;
constexpr std::int64_t kCudaBlock = 2048;
// Finite, so that a row with no key in one block leaves no NaN behind.
constexpr double kHidden = -1e30;

struct Stretch {
  std::int64_t begin;
  std::int64_t end;
  std::int64_t place = 0;  // Among the tokens that its rank has.

  std::int64_t size() const { return end - begin; }
  at::Tensor of(const at::Tensor& tokens) const { return tokens.narrow(0, place, size()); }
};
using Hand = std::vector<Stretch>;  // Ascending.
using Hands = std::vector<Hand>;    // By member.

// Those of a hand's tokens that `wanted` has too, with their places, in stretches of at most
// `most`.
Hand overlap(const Hand& hand, const Hand& wanted,
             std::int64_t most = std::numeric_limits<std::int32_t>::max()) {
  Hand common;
  std::int64_t place = 0;
  for (const Stretch& own : hand) {
    for (const Stretch& other : wanted) {
      const std::int64_t end = std::min(own.end, other.end);
      for (std::int64_t begin = std::max(own.begin, other.begin); begin < end; begin += most)
        common.push_back({begin, std::min(begin + most, end), place + begin - own.begin});
    }
    place += own.size();
  }
  return common;
}

at::Tensor room_for(const Hand& hand, const at::Tensor& like) {
  std::vector<std::int64_t> shape = like.sizes().vec();
  shape[0] = 0;
  for (const Stretch& stretch : hand) shape[0] += stretch.size();
  return at::empty(shape, like.options());
}

// Calls `copy` with each stretch of `tokens`, and with its place in `packed`, where they lie end to
// end.
template <typename Copy>
void pair_up(const Hand& stretches, const at::Tensor& tokens, const at::Tensor& packed,
             const Copy& copy) {
  std::int64_t place = 0;
  for (const Stretch& stretch : stretches)
    copy(stretch.of(tokens),
         packed.narrow(0, std::exchange(place, place + stretch.size()), stretch.size()));
}

at::Tensor redeal(const at::Tensor& mine, const AxisRef& axis, const Hands& from, const Hands& to) {
  const at::Tensor values = mine.tensor_data();
  const int me = axis->member();
  std::vector<at::Tensor> incoming;
  std::vector<at::Tensor> outgoing;
  for (int other = 0; other < axis->members(); ++other) {
    const Hand sent = overlap(from[me], to[other]);
    pair_up(sent, values, outgoing.emplace_back(room_for(sent, values)),
            [](const at::Tensor& own, const at::Tensor& packed) { packed.copy_(own); });
    incoming.push_back(room_for(overlap(to[me], from[other]), values));
  }
  axis->finish(axis->all_to_all(incoming, outgoing, values.sizes().slice(1)));
  const at::Tensor dealt = room_for(to[me], values);
  for (int other = 0; other < axis->members(); ++other) {
    pair_up(overlap(to[me], from[other]), dealt, incoming[other],
            [](const at::Tensor& own, const at::Tensor& packed) { own.copy_(packed); });
  }
  return linked(dealt, mine, [axis, from, to](const at::Tensor& gradient) {
    return redeal(gradient, axis, to, from);
  });
}

// Works on [batch, groups, queries of a group, tokens, size]. `pairs` are [tokens, 2, batch,
// groups, size].
class Ring : public torch::CustomClassHolder {
 public:
  Ring(AxisRef axis, Hands hands, RingSettings settings, const at::Tensor& query)
      : axis_(std::move(axis)),
        hands_(std::move(hands)),
        settings_(std::move(settings)),
        wide_(c10::promoteTypes(query.scalar_type(), at::kFloat)),
        block_(query.is_cpu() ? kCpuBlock : kCudaBlock),
        seed_(settings_.dropout > 0 ? OwnRandomness::draw_seed() : 0) {
    const std::int64_t length = hands_.front().back().end;
    if (settings_.lengths.empty()) settings_.lengths.assign(query.size(1), length);
    std::vector<std::int64_t> first_keys;
    for (const std::int64_t each : settings_.lengths) {
      const std::int64_t start = std::ssize(first_keys) % length;
      for (std::int64_t i = 0; i < each; ++i)
        first_keys.push_back(start + std::max<std::int64_t>(i + 1 - settings_.window, 0));
    }
    const at::Tensor on_host = at::tensor(first_keys).view({-1, length});
    earliest_keys_ = on_host.amin(0);
    first_keys_ = (query.is_cpu() ? on_host : on_host.pin_memory())
                      .to(query.device(), /*non_blocking=*/true)
                      .view({-1, 1, 1, length, 1});
  }

  // Returns the result, and each query's log-sum-exp.
  std::pair<at::Tensor, at::Tensor> forward(const at::Tensor& query,
                                            const at::Tensor& pairs) const {
    const at::Tensor out = at::zeros(query.sizes(), query.options().dtype(wide_));
    at::Tensor totals =
        at::full({query.size(0), query.size(1), query.size(2), 1}, kHidden, out.options());
    go_round(
        pairs, nullptr, [&](const Stretch& queries, const Stretch& keys, const at::Tensor& held) {
          const std::int64_t groups = held.size(3);
          const at::Tensor scores =
              scores_of(grouped(queries, query, groups), keys_of(keys, held, 0), queries, keys)
                  .first;
          const at::Tensor before = grouped(queries, totals, groups);
          const at::Tensor total = at::logaddexp(before, scores.logsumexp(-1, /*keepdim=*/true));
          const at::Tensor weights = scores.sub_(total).exp_();
          grouped(queries, out, groups)
              .mul_(before.sub(total).exp_())
              .add_(dropped(weights, kept_of(weights))
                        .to(held.dtype())
                        .matmul(keys_of(keys, held, 1)));
          before.copy_(total);
        });
    return {out.to(query.dtype()), totals};
  }

  std::pair<at::Tensor, at::Tensor> backward(const at::Tensor& gradient, const at::Tensor& query,
                                             const at::Tensor& pairs, const at::Tensor& out,
                                             const at::Tensor& totals) const {
    const at::Tensor along = gradient.to(wide_).mul(out).sum(-1, /*keepdim=*/true);
    const at::Tensor to_query = at::zeros(query.sizes(), totals.options());
    at::Tensor to_pairs = at::zeros(pairs.sizes(), totals.options());
    go_round(pairs, &to_pairs,
             [&](const Stretch& queries, const Stretch& keys, const at::Tensor& held) {
               const auto rows_of = [&](const at::Tensor& tensor) {
                 return grouped(queries, tensor, held.size(3));
               };
               const auto [scores, capped] =
                   scores_of(rows_of(query), keys_of(keys, held, 0), queries, keys);
               const at::Tensor weights = scores.sub_(rows_of(totals)).exp_();
               const at::Tensor is_kept = kept_of(weights);
               keys_of(keys, to_pairs, 1)
                   .add_(dropped(weights, is_kept)
                             .to(held.dtype())
                             .mT()
                             .matmul(rows_of(gradient))
                             .sum(2, /*keepdim=*/true));
               at::Tensor to_scores =
                   dropped(rows_of(gradient).matmul(keys_of(keys, held, 1).mT()).to(wide_), is_kept)
                       .sub_(rows_of(along))
                       .mul_(weights);
               if (capped.defined()) to_scores = at::tanh_backward(to_scores, capped);
               to_scores = to_scores.mul_(settings_.scale).to(held.dtype());
               rows_of(to_query).add_(to_scores.matmul(keys_of(keys, held, 0)));
               keys_of(keys, to_pairs, 0)
                   .add_(to_scores.mT().matmul(rows_of(query)).sum(2, /*keepdim=*/true));
             });
    return {to_query.to(query.dtype()), to_pairs.to(pairs.dtype())};
  }

 private:
  static at::Tensor grouped(const Stretch& queries, const at::Tensor& tensor, std::int64_t groups) {
    return queries.of(tensor).unflatten(2, {groups, -1}).permute({1, 2, 3, 0, 4});
  }
  static at::Tensor keys_of(const Stretch& keys, const at::Tensor& pairs, int which) {
    return keys.of(pairs).select(1, which).permute({1, 2, 0, 3}).unsqueeze(2);
  }

  // And with a soft cap, the tanh that went into them.
  std::pair<at::Tensor, at::Tensor> scores_of(const at::Tensor& query, const at::Tensor& key,
                                              const Stretch& queries, const Stretch& keys) const {
    at::Tensor scores = query.matmul(key.mT()).to(wide_).mul_(settings_.scale);
    at::Tensor capped;
    if (settings_.soft_cap > 0) {
      capped = scores.div_(settings_.soft_cap).tanh_();
      scores = capped.mul(settings_.soft_cap);
    }
    if (!settings_.is_causal) return {scores, capped};
    const at::Tensor places = at::arange(keys.begin, keys.end, first_keys_.options());
    const at::Tensor is_later =
        places.gt(at::arange(queries.begin, queries.end, places.options()).unsqueeze(1));
    return {scores.masked_fill_(
                places.lt(first_keys_.slice(3, queries.begin, queries.end)).logical_or(is_later),
                kHidden),
            capped};
  }

  at::Tensor kept_of(const at::Tensor& weights) const {
    return settings_.dropout > 0 ? at::empty(weights.sizes(), weights.options().dtype(at::kBool))
                                       .bernoulli_(1 - settings_.dropout)
                                 : at::Tensor();
  }
  at::Tensor dropped(const at::Tensor& weights, const at::Tensor& is_kept) const {
    return is_kept.defined() ? weights.mul(is_kept).div_(1 - settings_.dropout) : weights;
  }

  // Starts to pass `held`, which is of the member `turn` places back, on to the next member.
  TeamAxis::Pending pass_on(const at::Tensor& held, int turn) const {
    const int members = axis_->members();
    std::vector<at::Tensor> incoming(members, held.narrow(0, 0, 0));
    std::vector<at::Tensor> outgoing = incoming;
    const at::Tensor next = incoming[behind(1)] = room_for(hands_[behind(turn + 1)], held);
    outgoing[behind(members - 1)] = held;
    TeamAxis::Pending pending = axis_->all_to_all(incoming, outgoing, held.sizes().slice(1));
    pending.result = next;
    return pending;
  }
  int behind(int places) const {
    return (axis_->member() + axis_->members() - (places % axis_->members())) % axis_->members();
  }

  // Calls `work` for each pair of blocks that the mask leaves. `companion` travels with the keys,
  // and comes home.
  template <typename Work>
  void go_round(at::Tensor held, at::Tensor* companion, const Work& work) const {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto blocks_of = [&](int member) {
      return overlap(hands_[member], hands_[member], block_);
    };
    for (int turn = 0; turn < axis_->members(); ++turn) {
      const bool is_last = turn + 1 == axis_->members();
      const TeamAxis::Pending next = is_last ? TeamAxis::Pending() : pass_on(held, turn);
      {
        std::optional<OwnRandomness> same_in_backward;
        if (settings_.dropout > 0) same_in_backward.emplace(*axis_, held.device(), seed_ + turn);
        for (const Stretch& queries : blocks_of(behind(0))) {
          const std::int64_t earliest =
              earliest_keys_.const_data_ptr<std::int64_t>()[queries.begin];
          for (const Stretch& keys : blocks_of(behind(turn))) {
            if (!settings_.is_causal || (keys.begin < queries.end && keys.end > earliest))
              work(queries, keys, held);
          }
        }
      }
      if (!is_last) held = axis_->finish(next);
      if (companion != nullptr) *companion = axis_->finish(pass_on(*companion, turn));
    }
  }

  AxisRef axis_;
  Hands hands_;
  RingSettings settings_;
  at::ScalarType wide_;
  std::int64_t block_;
  std::uint64_t seed_;
  at::Tensor first_keys_;     // That each query sees.
  at::Tensor earliest_keys_;  // The same over all rows, on the host.
};

struct RingFunction : autograd::Function<RingFunction> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& pairs, const c10::intrusive_ptr<Ring>& ring) {
    auto [out, totals] = ring->forward(query, pairs);
    context->save_for_backward({query, pairs, out, totals});
    context->saved_data["ring"] = c10::IValue::make_capsule(ring);
    return out;
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    if (c10::GradMode::is_enabled())
      throw Error("attention over a ring of ranks needs a backward without create_graph");
    const autograd::variable_list saved = context->get_saved_variables();
    const auto& ring = dynamic_cast<const Ring&>(*context->saved_data["ring"].toCapsule());
    auto [to_query, to_pairs] = ring.backward(gradients[0], saved[0], saved[1], saved[2], saved[3]);
    return {to_query, to_pairs, {}};
  }
};

}  // namespace

at::Tensor ring_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const AxisRef& axis, const Cut& cut, std::int64_t length,
                          const RingSettings& settings) {
  const int members = axis->members();
  Hands in_order;
  Hands balanced;
  for (int member = 0; member < members; ++member) {
    in_order.push_back(
        {{cut.begin(length, member, members), cut.begin(length, member + 1, members)}});
    const auto stretch = [&](std::int64_t i) {
      return Stretch{length * i / (2 * std::int64_t{members}),
                     length * (i + 1) / (2 * std::int64_t{members})};
    };
    balanced.push_back({stretch(member), stretch((2 * members) - 1 - member)});
  }
  const at::Tensor queries = redeal(query, axis, in_order, balanced);
  const at::Tensor pairs = redeal(at::stack({key, value}, 1), axis, in_order, balanced);
  const auto ring = c10::make_intrusive<Ring>(axis, balanced, settings, query);
  return redeal(RingFunction::apply(queries, pairs, ring), axis, balanced, in_order);
}

}  // namespace lockstep::internal
