#include "lockstep/fsdp/libtorch/random_fill.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::internal {
namespace {

// libtorch draws normal numbers in blocks of this many, and one more block if any are left over. So
// a short fill with the same remainder really runs, and only whole blocks are skipped.
constexpr std::int64_t kBlock = 16;

void fill_scratch(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments,
                  std::int64_t count, const at::Generator& generator) {
  std::vector<c10::IValue> stack(arguments.begin(), arguments.end());
  stack.front() = at::empty({count}, arguments.front().toTensor().scalar_type());
  stack.back() = generator;
  op.callBoxed(stack);
}

// The Mersenne Twister's step to its next block of words, which libtorch keeps private.
void twist(std::array<std::uint32_t, at::MERSENNE_STATE_N>& state) {
  constexpr int kSize = at::MERSENNE_STATE_N;
  constexpr int kShift = at::MERSENNE_STATE_M;
  const auto update = [&](int i, int next, int far) {
    const std::uint32_t mixed = (state[i] & at::UMASK) | (state[next] & at::LMASK);
    state[i] = state[far] ^ (mixed >> 1U) ^ ((mixed & 1U) != 0 ? at::MATRIX_A : 0);
  };
  for (int i = 0; i < kSize - kShift; ++i) update(i, i + 1, i + kShift);
  for (int i = kSize - kShift; i < kSize - 1; ++i) update(i, i + 1, i + kShift - kSize);
  update(kSize - 1, 0, kShift - 1);
}

void discard(at::Generator generator, std::int64_t words) {
  const std::scoped_lock lock(generator.mutex());
  auto& cpu = *generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = cpu.engine();
  at::mt19937_data_pod data = engine.data();
  // The draw that brings `left_` to zero is the first of the next block.
  for (; words >= data.left_; data.next_ = 1) {
    words -= std::exchange(data.left_, at::MERSENNE_STATE_N);
    twist(data.state_);
  }
  data.left_ -= static_cast<int>(words);
  data.next_ += words;
  engine.set_data(data);
  cpu.set_engine(engine);
}

// No release promises how many words an element takes, so it is tried, at a size that is past
// libtorch's threshold for using threads.
std::optional<int> probe_words_per_element(const c10::OperatorHandle& op,
                                           std::span<const c10::IValue> arguments) {
  constexpr std::int64_t kTail = kBlock + 5;
  constexpr std::int64_t kSkipped = 1 << 16;
  const at::Generator filling = at::detail::createCPUGenerator();
  fill_scratch(op, arguments, kTail + kSkipped, filling);
  for (const int words : {1, 2}) {
    const at::Generator skipping = at::detail::createCPUGenerator();
    fill_scratch(op, arguments, kTail, skipping);
    discard(skipping, kSkipped * words);
    if (skipping.get_state().equal(filling.get_state())) return words;
  }
  return std::nullopt;
}

}  // namespace

bool skip_random_fill(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments,
                      const at::Generator& generator) {
  const std::string& name = op.schema().name();
  if (name != "aten::normal_" && name != "aten::uniform_") return false;
  const at::Tensor& target = arguments.front().toTensor();
  if (!target.is_contiguous() || target.numel() < 2 * kBlock) return false;

  thread_local std::map<std::pair<std::string, at::ScalarType>, std::optional<int>> known;
  const auto [entry, is_new] = known.try_emplace({name, target.scalar_type()});
  if (is_new) entry->second = probe_words_per_element(op, arguments);
  if (!entry->second) return false;

  const std::int64_t tail = kBlock + (target.numel() % kBlock);
  fill_scratch(op, arguments, tail, generator);
  discard(generator, (target.numel() - tail) * *entry->second);
  return true;
}

}  // namespace lockstep::internal
