#include "lockstep/fsdp/cuts/cut_call.h"

#include "lockstep/fsdp/cuts/own_randomness.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {

c10::IValue* CutCall::find(std::string_view argument) const {
  const std::vector<c10::Argument>& formal = op.schema().arguments();
  for (std::size_t i = 0; i < formal.size(); ++i) {
    if (formal[i].name() == argument) return &arguments()[i];
  }
  return nullptr;
}

void CutCall::share_from(std::size_t first) const {
  for (c10::IValue& argument : arguments().subspan(first))
    argument = map_tensors(argument, [&](const at::Tensor& each) { return shared(each, axis); });
}

bool CutCall::draws_random_numbers() const {
  if (!op.hasTag(at::Tag::nondeterministic_seeded) && name() != "causal_attention") return false;
  for (const char* rate : {"p", "dropout_p", "dropout"}) {
    if (const c10::IValue* given = find(rate);
        given != nullptr && given->isDouble() && given->toDouble() == 0)
      return false;
  }
  const c10::IValue* trains = find("train");
  return trains == nullptr || !trains->isBool() || trains->toBool();
}

void CutCall::run() const {
  std::optional<OwnRandomness> randomness;
  if (draws_random_numbers())
    randomness.emplace(*axis, tensor(0).device(), OwnRandomness::draw_seed());
  op.callBoxed(stack);
}

void CutCall::run_and_wrap(const Cut& cut, std::int64_t size) const {
  run();
  for (c10::IValue& result : results())
    result =
        map_tensors(result, [&](const at::Tensor& part) { return wrap(part, axis, cut, size); });
}

}  // namespace lockstep::internal
