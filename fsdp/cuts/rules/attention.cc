#include <ATen/ops/empty.h>
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <vector>

#include "lockstep/fsdp/cuts/own_randomness.h"
#include "lockstep/fsdp/cuts/rules/ring.h"
#include "lockstep/fsdp/cuts/rules/rules.h"

namespace lockstep::internal {
namespace {

using Triple = std::array<at::Tensor, 3>;  // Queries, keys and values.

template <typename Change>
Triple each_of(const Triple& tensors, const Change& change) {
  return {change(tensors[0]), change(tensors[1]), change(tensors[2])};
}

// The queries are cut along `heads`. Keys and values may have fewer heads than there are ranks.
at::Tensor by_heads(const Triple& inputs, std::int64_t heads,
                    const std::function<at::Tensor(const Triple&)>& attend) {
  const AxisRef axis = CutTensor::of(inputs[0])->axis;
  const Cut cut = *CutTensor::of(inputs[0])->cut;
  const std::int64_t count = inputs[0].size(heads);
  const std::int64_t group = count / inputs[1].size(heads);
  const std::int64_t first = cut.begin(count, axis->member(), axis->members());
  const std::int64_t end = cut.begin(count, axis->member() + 1, axis->members());
  const auto needed = [&](const at::Tensor& keys) {
    if (keys.size(heads) % cut.pieces == 0) return part_under(keys, axis, cut);
    const at::Tensor all = shared(keys, axis);
    return group > 1 && first / group == (end - 1) / group
               ? all.narrow(heads, first / group, 1)
               : all.repeat_interleave(group, heads).slice(heads, first, end);
  };
  return wrap(attend({part_of(inputs[0]), needed(inputs[1]), needed(inputs[2])}), axis, cut, count);
}

// libtorch's operator or ours, with its settings.
class Attention {
 public:
  explicit Attention(const CutCall& call)
      : is_ours(call.name() == "causal_attention"),
        heads(is_ours ? 2 : 1),
        tokens(3 - heads),
        is_causal(is_ours || call.find("is_causal")->toBool()),
        op_(call.op),
        arguments_(call.arguments().begin(), call.arguments().end()),
        draws_(call.draws_random_numbers()) {
    const c10::IValue& scale = *call.find("scale");
    ring_.scale = scale.isNone() ? 1 / std::sqrt(static_cast<double>(call.tensor(0).size(-1)))
                                 : scale.toDouble();
    ring_.dropout = call.find(is_ours ? "dropout" : "dropout_p")->toDouble();
    ring_.is_causal = is_causal;
    if (!is_ours) return;
    ring_.lengths = call.find("lengths")->toIntVector();
    ring_.window = call.find("window")->toInt();
    ring_.soft_cap = call.find("soft_cap")->toDouble();
  }

  bool lengths_are_rows(const at::Tensor& query) const {
    return !is_ours || std::ranges::count(ring_.lengths, query.size(1)) == query.size(0);
  }
  bool rows_are_apart(std::int64_t length) const {
    std::int64_t start = 0;
    return std::ranges::all_of(ring_.lengths, [&](std::int64_t each) {
      return (std::exchange(start, start + each) % length) + each <= length;
    });
  }

  std::optional<OwnRandomness> randomness(const TeamAxis& axis, c10::Device device) const {
    if (!draws_) return std::nullopt;
    return std::optional<OwnRandomness>(std::in_place, axis, device, OwnRandomness::draw_seed());
  }

  at::Tensor run_drawing(const TeamAxis& axis, const Triple& parts, const at::Tensor& mask) const {
    torch::jit::Stack stack = arguments_;
    std::ranges::copy(parts, stack.begin());
    if (mask.defined()) stack[3] = mask;
    if (is_ours && lengths_are_rows(arguments_[0].toTensor()))
      stack[3] = std::vector(parts[0].size(0), parts[0].size(1));
    const std::optional<OwnRandomness> own = randomness(axis, parts[0].device());
    op_.callBoxed(stack);
    return stack[0].toTensor();
  }

  // The parts are plain, and cut along the tokens. Where the heads divide, each rank takes some of
  // them for all tokens.
  at::Tensor over_tokens(const AxisRef& axis, const Triple& parts, const Cut& cut,
                         std::int64_t length) const {
    const int members = axis->members();
    if (parts[0].size(heads) % members != 0) {
      const auto tokens_first = [&](const at::Tensor& part) { return part.movedim(tokens, 0); };
      const auto [query, key, value] = each_of(parts, tokens_first);
      return ring_attention(query, key, value, axis, cut, length, ring_).movedim(0, tokens);
    }
    const Cut by_head{heads, 1, members};
    const Triple all_tokens = each_of(parts, [&](const at::Tensor& part) {
      const std::int64_t copies = members / std::gcd<std::int64_t>(part.size(heads), members);
      return recut(copies > 1 ? part.repeat_interleave(copies, heads) : part, axis, cut, length,
                   by_head);
    });
    return recut(run_drawing(*axis, all_tokens, {}), axis, by_head, parts[0].size(heads), cut);
  }

  bool is_ours;
  std::int64_t heads;  // Dimensions.
  std::int64_t tokens;
  bool is_causal;

 private:
  const c10::OperatorHandle& op_;
  torch::jit::Stack arguments_;
  bool draws_;
  RingSettings ring_;
};

}  // namespace

bool run_attention(const CutCall& call) {
  const Attention attention(call);
  const Triple inputs{call.tensor(0), call.tensor(1), call.tensor(2)};
  const auto& [query, key, value] = inputs;
  const std::optional<Cut> cut = call.cut_of(query);
  const std::int64_t heads = attention.heads;
  const std::int64_t tokens = attention.tokens;
  if (!cut || query.dim() != 4 || key.dim() != 4 || key.sizes() != value.sizes() ||
      query.size(heads) % key.size(heads) != 0 || key.size(0) != query.size(0))
    return false;
  const AxisRef& axis = call.axis;
  const std::int64_t size = query.size(cut->dimension);
  const at::Tensor mask = attention.is_ours ? at::Tensor() : call.tensor(3);
  const auto mask_part = [&] {
    return mask.defined() ? call.operand(mask, *cut, cut->dimension + mask.dim() - 4) : mask;
  };
  if (cut->dimension == heads && cut->groups == 1) {
    call.answer(by_heads(inputs, heads, [&](const Triple& parts) {
      return attention.run_drawing(*axis, parts, mask_part());
    }));
    return true;
  }
  if (cut->dimension == tokens && cut->groups == 1 && !mask.defined() && key.size(tokens) == size &&
      attention.rows_are_apart(size)) {
    const Triple parts =
        each_of(inputs, [&](const at::Tensor& each) { return part_under(each, axis, *cut); });
    const auto spread = [&](const Triple& plain) {
      return attention.over_tokens(axis, plain, *cut, size);
    };
    const CutTensor* inner = CutTensor::of(parts[0]);
    const bool has_own_heads =
        inner != nullptr && inner->cut && inner->cut->dimension == heads && inner->cut->groups == 1;
    const auto spread_drawing = [&](const Triple& plain) {
      const std::optional<OwnRandomness> randomness =
          attention.randomness(*inner->axis, query.device());
      return spread(plain);
    };
    call.answer(wrap(
        has_own_heads ? by_heads(parts, heads, spread_drawing) : spread(each_of(parts, make_whole)),
        axis, cut, size));
    return true;
  }
  // Each query needs nothing of the others, so long as its place does not matter.
  const bool is_by_rows = cut->dimension == 0 && attention.lengths_are_rows(query);
  if (!is_by_rows && (cut->dimension != tokens || attention.is_causal)) return false;
  const auto operand = [&](const at::Tensor& each) {
    return is_by_rows ? part_under(each, axis, *cut) : shared(each, axis);
  };
  const Triple parts{part_of(query), operand(key), operand(value)};
  call.answer(wrap(attention.run_drawing(*axis, parts, mask_part()), axis, cut, size));
  return true;
}

}  // namespace lockstep::internal
