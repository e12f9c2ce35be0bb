#include "lockstep/fsdp/cuts/team_axis.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <cstdio>
#include <mutex>
#include <utility>

#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

thread_local std::string_view current_operator = "a backward or a call of Lockstep's";

at::Tensor bytes_in(const at::Tensor& tensor) {
  return tensor.numel() == 0 ? at::empty({0}, tensor.options().dtype(at::kByte))
                             : tensor.view(-1).view(at::kByte);
}

}  // namespace

TeamAxis::TeamAxis(Runtime& runtime, Kind kind, std::vector<int> ranks)
    : runtime_(&runtime),
      kind_(kind),
      ranks_(std::move(ranks)),
      team_(std::make_unique<Team>(runtime, ranks_)),
      member_(team_->rank()) {}

void TeamAxis::retire() {
  runtime_ = nullptr;
  team_.reset();
  lately_shared.clear();
  reduced_parameter = nullptr;
}

Runtime& TeamAxis::runtime() const {
  if (runtime_ == nullptr)
    throw Error("this tensor is cut over a team, whose ShardedModel has been destroyed");
  return *runtime_;
}

TeamAxis::Pending TeamAxis::start(const char* collective, const at::Tensor& result,
                                  at::IntArrayRef whole, std::vector<at::Tensor> operands,
                                  Team::Collective task) {
  const Runtime::Lock lock(runtime());
  ++collectives;
  for (const at::Tensor& operand : operands)
    traffic_bytes += static_cast<std::int64_t>(operand.nbytes());
  // With other seeds, their whole tensors would come apart at the first dropout.
  const std::uint64_t seed =
      at::globalContext().defaultGenerator(runtime().device()).current_seed();
  const Event done =
      team_->start(c10::str(collective, " of ", operands.front().scalar_type(), whole, " for ",
                            current_operator, ", with random seed ", seed),
                   operands, std::move(task));
  return {result, done, std::move(operands)};
}

at::Tensor TeamAxis::finish(const Pending& pending) const {
  const Runtime::Lock lock(runtime());
  runtime().finish(pending.done);
  return pending.result;
}

TeamAxis::Pending TeamAxis::all_reduce(const at::Tensor& terms, bool is_spare) {
  const c10::AutoGradMode no_grad(false);
  const at::Tensor sum = is_spare && terms.is_contiguous()
                             ? terms.tensor_data()
                             : terms.clone(at::MemoryFormat::Contiguous);
  return start("an all-reduce", sum, sum.sizes(), {sum},
               [flat = sum.view(-1)](Transport& team, Stream stream) {
                 team.all_reduce(stream, flat, ReduceOp::kSum);
               });
}

TeamAxis::Pending TeamAxis::reduce_scatter(const at::Tensor& terms, const Cut& cut, bool is_spare) {
  const c10::AutoGradMode no_grad(false);
  const bool is_ready = is_spare && terms.is_contiguous() && lies_in_rows(terms.sizes(), cut);
  const at::Tensor rows = is_ready
                              ? terms.tensor_data().view({members(), terms.numel() / members()})
                              : rows_for(terms, terms.sizes(), cut);
  const std::vector<at::Tensor> parts = parts_in(rows, terms.sizes(), cut);
  if (cut.pieces != members()) rows.zero_();
  for (int each = 0; !is_ready && each < members(); ++each)
    cut.by_groups(parts[each]).copy_(cut.place_in(terms, each, members()));
  return start("a reduce-scatter", parts[member_].tensor_data(), terms.sizes(), {rows},
               [flat = rows.view(-1)](Transport& team, Stream stream) {
                 team.reduce_scatter(stream, flat, ReduceOp::kSum);
               });
}

at::Tensor TeamAxis::all_gather(const at::Tensor& part, const Cut& cut, std::int64_t size) {
  const c10::AutoGradMode no_grad(false);
  std::vector<std::int64_t> shape = part.sizes().vec();
  shape[cut.dimension] = size;
  const at::Tensor rows = rows_for(part, shape, cut);
  const std::vector<at::Tensor> parts = parts_in(rows, shape, cut);
  parts[member_].copy_(part);
  finish(start("an all-gather", {}, shape, {rows},
               [bytes = bytes_in(rows)](Transport& team, Stream stream) {
                 team.all_gather(stream, bytes);
               }));
  if (lies_in_rows(shape, cut)) return rows.view(shape).tensor_data();
  at::Tensor whole = at::empty(shape, part.options());
  for (int each = 0; each < members(); ++each)
    cut.place_in(whole, each, members()).copy_(cut.by_groups(parts[each]));
  return whole;
}

at::Tensor TeamAxis::recut(const at::Tensor& part, const Cut& from, std::int64_t size,
                           const Cut& to) {
  const c10::AutoGradMode no_grad(false);
  std::vector<std::int64_t> shape = part.sizes().vec();
  shape[from.dimension] = size;
  at::Tensor result = at::empty(to.part_shape(shape, member_, members()), part.options());
  std::vector<at::Tensor> incoming;
  std::vector<at::Tensor> outgoing;
  for (int each = 0; each < members(); ++each) {
    incoming.push_back(at::empty(from.part_shape(result.sizes(), each, members()), part.options()));
    outgoing.push_back(at::empty(to.part_shape(part.sizes(), each, members()), part.options()));
    to.by_groups(outgoing.back()).copy_(to.place_in(part, each, members()));
  }
  finish(all_to_all(incoming, outgoing, shape));
  for (int each = 0; each < members(); ++each)
    from.place_in(result, each, members()).copy_(from.by_groups(incoming[each]));
  return result;
}

TeamAxis::Pending TeamAxis::all_to_all(const std::vector<at::Tensor>& incoming,
                                       const std::vector<at::Tensor>& outgoing,
                                       at::IntArrayRef whole) {
  std::vector<at::Tensor> operands = incoming;
  operands.insert(operands.end(), outgoing.begin(), outgoing.end());
  return start("an all-to-all", {}, whole, std::move(operands),
               [in = c10::fmap(incoming, bytes_in), out = c10::fmap(outgoing, bytes_in)](
                   Transport& team, Stream stream) { team.all_to_all(stream, in, out); });
}

void TeamAxis::share_generators() {
  if (members() == 1) return;
  const Runtime::Lock lock(runtime());
  for (const c10::Device device : {c10::Device(c10::kCPU), runtime().device()}) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock generator_lock(generator.mutex());
    const at::Tensor state = generator.get_state().to(runtime().device());
    runtime().finish(team_->start(
        "a broadcast of the random state", state,
        [state](Transport& team, Stream stream) { team.broadcast(stream, state, 0); }));
    generator.set_state(state.cpu());
  }
}

void TeamAxis::note_gathered_for(const std::string& name, std::int64_t bytes) {
  const auto [entry, is_first] = gathered_for.try_emplace(name);
  entry->second += bytes;
  if (!is_first || runtime().rank() != 0) return;
  std::fputs(
      c10::str("lockstep (slow): ", name, " has no rule for a tensor that is cut this way, so ",
               bytes, " bytes were gathered for it\n")
          .c_str(),
      stderr);
}

std::vector<at::Tensor> TeamAxis::parts_in(const at::Tensor& rows, at::IntArrayRef whole,
                                           const Cut& cut) const {
  std::vector<at::Tensor> parts;
  for (int each = 0; each < members(); ++each) {
    const std::vector<std::int64_t> shape = cut.part_shape(whole, each, members());
    parts.push_back(rows[each].narrow(0, 0, c10::multiply_integers(shape)).view(shape));
  }
  return parts;
}

at::Tensor TeamAxis::rows_for(const at::Tensor& like, at::IntArrayRef whole, const Cut& cut) const {
  return at::empty(
      {members(), c10::multiply_integers(cut.part_shape(whole, members() - 1, members()))},
      like.options());
}

bool TeamAxis::lies_in_rows(at::IntArrayRef whole, const Cut& cut) const {
  return cut.pieces == members() &&
         cut.groups * c10::multiply_integers(whole.slice(0, cut.dimension)) == 1;
}

NamedOperator::NamedOperator(std::string_view name)
    : outer_(std::exchange(current_operator, name)) {}

NamedOperator::~NamedOperator() { current_operator = outer_; }

}  // namespace lockstep::internal
