#include "lockstep/collectives/user_collectives.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/wire.h"
#include "lockstep/collectives/world.h"

namespace lockstep::internal {
namespace {

constexpr ParticipantId kHost = 1;  // The first that is added.

struct Started {
  Event arrived;
  Delivery deliver;
};

bool reduces(CollectiveKind kind) {
  return kind == CollectiveKind::kAllReduce || kind == CollectiveKind::kReduceScatter;
}

std::string name_of(CollectiveKind kind) {
  constexpr std::array kNames{"barrier", "broadcast", "all_reduce", "all_gather", "reduce_scatter"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string describe(const CollectiveCall& call, const at::Tensor& tensor) {
  if (call.kind == CollectiveKind::kBarrier) return "barrier()";
  constexpr std::array kOps{"sum", "mean", "product", "min", "max", "and", "or", "xor"};
  std::string text = c10::str(name_of(call.kind), "(", tensor.scalar_type(), tensor.sizes());
  if (reduces(call.kind)) absl::StrAppend(&text, ", ", kOps.at(static_cast<std::size_t>(call.op)));
  if (call.kind == CollectiveKind::kBroadcast) {
    text += call.root == kFirstActiveRank ? ", from the first active rank"
                                          : absl::StrCat(", from rank ", call.root);
  }
  return text + ")";
}

void validate(const CollectiveCall& call, const at::Tensor& tensor, int size) {
  const auto require = [&](bool condition, const std::string& need) {
    if (!condition) throw Error(absl::StrCat(name_of(call.kind), " needs ", need));
  };
  require(tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_quantized(),
          "a defined, dense tensor");
  require(call.root >= kFirstActiveRank && call.root < size,
          absl::StrCat("a root from 0 to ", size - 1, ", not ", call.root));
  if (call.kind == CollectiveKind::kReduceScatter) {
    require(tensor.dim() > 0 && tensor.size(0) % size == 0,
            c10::str("a first dimension that divides by ", size, ", not ", tensor.sizes()));
  }
  if (!reduces(call.kind)) return;
  require(!c10::isBarebonesUnsignedType(tensor.scalar_type()) &&
              !c10::isFloat8Type(tensor.scalar_type()),
          c10::str("a dtype that has arithmetic, not ", tensor.scalar_type()));
  require(!tensor.is_complex(), "real numbers; use at::view_as_real");
  require(call.op != ReduceOp::kMean || tensor.is_floating_point(),
          "a floating-point tensor for a mean");
  require(call.op < ReduceOp::kBitAnd || !tensor.is_floating_point(),
          "an integer or boolean tensor for a bitwise operation");
}

// The value of `dtype` that `op` ignores.
at::Scalar identity(ReduceOp op, at::ScalarType dtype) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const bool is_unsigned = dtype == at::kByte || dtype == at::kBool;
  const std::size_t bits = dtype == at::kBool ? 1 : 8 * c10::elementSize(dtype);
  const auto highest =
      static_cast<std::int64_t>(~std::uint64_t{0} >> (64 - bits + (is_unsigned ? 0 : 1)));
  switch (op) {
    case ReduceOp::kProduct:
      return 1;
    case ReduceOp::kMin:
      return at::isFloatingType(dtype) ? at::Scalar(kInfinity) : at::Scalar(highest);
    case ReduceOp::kMax:
      if (at::isFloatingType(dtype)) return -kInfinity;
      return is_unsigned ? 0 : -highest - 1;
    case ReduceOp::kBitAnd:
      return is_unsigned ? highest : -1;
    default:
      return 0;
  }
}

// `tensor` as a transport wants it: itself if possible, unless `copy` is set.
at::Tensor stage(const at::Tensor& tensor, c10::Device device, bool copy) {
  // Memory that only an operator may read, such as a sharded parameter's, carries this key.
  copy |= tensor.key_set().has(c10::DispatchKey::DeferredInit) || tensor.is_conj() ||
          tensor.is_neg() || tensor.device() != device || !tensor.is_contiguous();
  if (!copy) return tensor.detach();
  return at::empty(tensor.sizes(), tensor.options().device(device)).copy_(tensor);
}

Delivery write_back(const at::Tensor& tensor, const at::Tensor& staged) {
  return [tensor, staged] {
    if (staged.storage().unsafeGetStorageImpl() != tensor.storage().unsafeGetStorageImpl()) {
      const c10::InferenceMode like_the_tensor(tensor.is_inference());
      tensor.detach().copy_(staged);
    } else if (!tensor.is_inference()) {
      tensor.unsafeGetTensorImpl()->bump_version();
    }
    return std::vector{tensor};
  };
}

Started broadcast(Runtime& runtime, const at::Tensor& tensor, const at::Tensor& staged, int root,
                  const RankSet& active) {
  if (root == kFirstActiveRank) root = active.list().front();
  if (!active.contains(root)) {
    runtime.monitor().raise(absl::StrCat(
        "cannot broadcast from rank ", root,
        ", which has joined and has no value to give. Use lockstep::kFirstActiveRank as the root"));
  }
  return {runtime.start("broadcast", staged,
                        [&transport = runtime.transport(), staged, root](Stream stream) {
                          transport.broadcast(stream, staged.view(-1), root);
                        }),
          write_back(tensor, staged)};
}

Started reduce(Runtime& runtime, const CollectiveCall& call, const at::Tensor& tensor,
               const at::Tensor& staged, const RankSet& active) {
  const bool scatter = call.kind == CollectiveKind::kReduceScatter;
  const bool mean = call.op == ReduceOp::kMean;
  const ReduceOp op = mean ? ReduceOp::kSum : call.op;
  const auto divisor = static_cast<double>(active.list().size());
  const Event arrived =
      runtime.start("reduce", staged, [=, &transport = runtime.transport()](Stream stream) {
        if (scatter) {
          transport.reduce_scatter(stream, staged.view(-1), op);
        } else {
          transport.all_reduce(stream, staged.view(-1), op);
        }
        if (mean) staged.div_(divisor);
      });
  if (!scatter) return {arrived, write_back(tensor, staged)};
  const std::int64_t rows = staged.size(0) / runtime.size();
  const at::Tensor mine = staged.narrow(0, rows * runtime.rank(), rows);
  return {arrived, [mine, device = tensor.device()] {
            return std::vector{mine.to(device, mine.scalar_type(), false, /*copy=*/true)};
          }};
}

// Pads every rank's rows to the longest.
Started all_gather(Runtime& runtime, const at::Tensor& tensor, const at::Tensor& staged) {
  std::vector<double> rows(runtime.size());
  rows[runtime.rank()] = static_cast<double>(staged.size(0));
  rows = runtime.channel().sum(rows, "all_gather");

  std::vector<std::int64_t> sizes = staged.sizes().vec();
  sizes[0] = static_cast<std::int64_t>(std::ranges::max(rows));
  sizes.insert(sizes.begin(), runtime.size());
  const at::Tensor whole = at::zeros(sizes, staged.options());
  whole[runtime.rank()].narrow(0, 0, staged.size(0)).copy_(staged);
  const Event arrived =
      runtime.start("all_gather", whole, [&transport = runtime.transport(), whole](Stream stream) {
        transport.all_gather(stream, whole.view(-1));
      });
  return {arrived, [whole, rows, device = tensor.device()] {
            std::vector<at::Tensor> parts = whole.to(device).unbind();
            for (std::size_t i = 0; i < parts.size(); ++i) {
              parts[i] = parts[i].narrow(0, 0, static_cast<std::int64_t>(rows[i]));
            }
            return parts;
          }};
}

Started run(Runtime& runtime, const CollectiveCall& call, const at::Tensor& tensor,
            const at::Tensor& staged, const RankSet& active) {
  if (call.kind == CollectiveKind::kBarrier) {
    return {runtime.streams().record(Stream::kReduce), [] { return std::vector<at::Tensor>(); }};
  }
  if (call.kind == CollectiveKind::kBroadcast) {
    return broadcast(runtime, tensor, staged, call.root, active);
  }
  if (call.kind == CollectiveKind::kAllGather) return all_gather(runtime, tensor, staged);
  return reduce(runtime, call, tensor, staged, active);
}

class JoinedRank final : public Participant {
 public:
  explicit JoinedRank(Runtime& runtime) : runtime_(runtime) {}

  void attend(const Meeting& meeting, const RankSet& active) override {
    CollectiveCall call{static_cast<CollectiveKind>(meeting.kind)};
    if (call.kind == CollectiveKind::kBarrier) return;
    at::ScalarType dtype{};
    std::vector<std::int64_t> sizes;
    WireReader(meeting.arguments).read(call.op, call.root, dtype, sizes);
    const at::Tensor operand = at::empty(sizes, at::dtype(dtype).device(runtime_.device()));
    if (reduces(call.kind)) operand.fill_(identity(call.op, dtype));
    const Started started = run(runtime_, call, operand, operand, active);
    runtime_.finish(started.arrived);
  }

 private:
  Runtime& runtime_;
};

}  // namespace

PendingResult::PendingResult(std::shared_ptr<Runtime> runtime, Event arrived, Delivery deliver)
    : runtime_(std::move(runtime)), arrived_(std::move(arrived)), deliver_(std::move(deliver)) {}

std::vector<at::Tensor> PendingResult::wait() {
  if (deliver_) {
    const Runtime::Lock lock(*runtime_);
    runtime_->finish(arrived_);
    result_ = std::exchange(deliver_, nullptr)();
  }
  return result_;
}

std::unique_ptr<PendingResult> start_collective(const std::shared_ptr<Runtime>& runtime,
                                                CollectiveCall call, const at::Tensor& tensor,
                                                CallSite site) {
  const Runtime::Lock lock = runtime->enter();
  Meeting meeting{.host = kHost, .kind = static_cast<std::uint32_t>(call.kind)};
  at::Tensor staged;
  if (call.kind != CollectiveKind::kBarrier) {
    validate(call, tensor, runtime->size());
    staged = stage(tensor, runtime->device(), call.kind == CollectiveKind::kReduceScatter);
    if (call.kind == CollectiveKind::kAllGather && staged.dim() == 0) staged = staged.unsqueeze(0);
    std::vector<std::int64_t> sizes = staged.sizes().vec();
    if (call.kind == CollectiveKind::kAllGather) sizes[0] = 0;  // Ranks may differ in it.
    meeting.arguments = encode(call.op, call.root, staged.scalar_type(), sizes);
  }
  meeting.description = describe(call, tensor);
  Started started;
  runtime->sequencer().meet(meeting, site, [&](const RankSet& active) {
    started = run(*runtime, call, tensor, staged, active);
  });
  return std::make_unique<PendingResult>(runtime, std::move(started.arrived),
                                         std::move(started.deliver));
}

void serve_user_collectives(Runtime& runtime) {
  const ParticipantId id = runtime.sequencer().add(std::make_shared<JoinedRank>(runtime));
  TORCH_INTERNAL_ASSERT(id == kHost);
}

}  // namespace lockstep::internal
