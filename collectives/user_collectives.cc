#include "lockstep/collectives/user_collectives.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <limits>
#include <string>
#include <utility>

#include <ATen/ops/cat.h>
#include <c10/util/accumulate.h>
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/group.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

constexpr ParticipantId kOwner = 1;  // The first that is added.

// Their table of rows must fit in a control message.
constexpr std::size_t kMostRanksInAllToAll = 2048;

// A meeting that has begun, as one of its members sees it.
struct Scene {
  Scene(Runtime& runtime, const Meeting& meeting, const Attendance& attendance)
      : runtime(runtime),
        members(meeting.members.empty() ? first_ranks(runtime.size()) : meeting.members),
        transport(runtime.group(members)),
        attendance(attendance) {}

  bool is_active(int member) const { return attendance.active.contains(members[member]); }

  Runtime& runtime;
  std::vector<int> members;
  Transport& transport;
  const Attendance& attendance;
};

struct Started {
  Event arrived;
  Delivery deliver;
};

bool reduces(CollectiveKind kind) {
  return kind == CollectiveKind::kAllReduce || kind == CollectiveKind::kReduceScatter;
}

std::string name_of(CollectiveKind kind) {
  constexpr std::array kNames{"barrier",        "broadcast",  "all_reduce", "all_gather",
                              "reduce_scatter", "all_to_all", "send"};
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
  require(call.kind != CollectiveKind::kAllToAll || tensor.dim() > 0,
          "tensors that have rows, not scalars");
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
  // With any other key, such as a conjugate's or a sharded parameter's, only an operator can read
  // it.
  const c10::DispatchKeySet keys = tensor.key_set() -
                                   c10::autograd_dispatch_keyset_with_ADInplaceOrView -
                                   c10::autocast_dispatch_keyset;
  copy |= keys.highestFunctionalityKey() != c10::DispatchKey::Dense || tensor.device() != device ||
          !tensor.is_contiguous();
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

Started broadcast(const Scene& scene, const at::Tensor& tensor, const at::Tensor& staged,
                  int root) {
  if (root == kFirstActiveRank) {
    for (root = 0; !scene.is_active(root);) ++root;
  }
  if (!scene.is_active(root)) {
    scene.runtime.monitor().raise(absl::StrCat(
        "cannot broadcast from rank ", scene.members[root],
        ", which has joined and has no value to give. Use lockstep::kFirstActiveRank as the root"));
  }
  return {scene.runtime.start("broadcast", staged,
                              [&transport = scene.transport, staged, root](Stream stream) {
                                transport.broadcast(stream, staged.view(-1), root);
                              }),
          write_back(tensor, staged)};
}

Started reduce(const Scene& scene, const CollectiveCall& call, const at::Tensor& tensor,
               const at::Tensor& staged) {
  const bool scatter = call.kind == CollectiveKind::kReduceScatter;
  const bool mean = call.op == ReduceOp::kMean;
  const ReduceOp op = mean ? ReduceOp::kSum : call.op;
  const auto divisor = static_cast<double>(scene.attendance.active.list().size());
  const Event arrived =
      scene.runtime.start("reduce", staged, [=, &transport = scene.transport](Stream stream) {
        if (scatter) {
          transport.reduce_scatter(stream, staged.view(-1), op);
        } else {
          transport.all_reduce(stream, staged.view(-1), op);
        }
        if (mean) staged.div_(divisor);
      });
  if (!scatter) return {arrived, write_back(tensor, staged)};
  const std::int64_t rows = staged.size(0) / scene.transport.size();
  const at::Tensor mine = staged.narrow(0, rows * scene.transport.rank(), rows);
  return {arrived, [mine, device = tensor.device()] {
            return std::vector{mine.to(device, mine.scalar_type(), false, /*copy=*/true)};
          }};
}

// The tally has every rank's rows, which are padded to the longest.
Started all_gather(const Scene& scene, const at::Tensor& tensor, const at::Tensor& staged) {
  const std::vector<double> rows = scene.attendance.tally.values(scene.members.size());
  std::vector<std::int64_t> sizes = staged.sizes().vec();
  sizes[0] = static_cast<std::int64_t>(std::ranges::max(rows));
  sizes.insert(sizes.begin(), scene.transport.size());
  const at::Tensor whole = at::zeros(sizes, staged.options());
  whole[scene.transport.rank()].narrow(0, 0, staged.size(0)).copy_(staged);
  const Event arrived = scene.runtime.start("all_gather", whole,
                                            [&transport = scene.transport, whole](Stream stream) {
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

std::vector<at::Tensor> as_bytes(const std::vector<at::Tensor>& parts) {
  std::vector<at::Tensor> bytes;
  for (const at::Tensor& part : parts)
    bytes.push_back(part.as_strided({part.numel()}, {1}).view(at::kByte));
  return bytes;
}

// The tally has the rows that each rank sends to each. `staged` is this rank's, one after another.
Started all_to_all(const Scene& scene, const at::Tensor& tensor, const at::Tensor& staged) {
  const int size = scene.transport.size();
  const std::vector<double> table = scene.attendance.tally.values(scene.members.size() * size);
  const auto rows = [&](int from, int to) {
    return static_cast<std::int64_t>(table[(from * size) + to]);
  };
  std::vector<std::int64_t> sent;
  std::vector<std::int64_t> received;
  for (int peer = 0; peer < size; ++peer) {
    sent.push_back(rows(scene.transport.rank(), peer));
    received.push_back(rows(peer, scene.transport.rank()));
    if (sent.back() == 0 || scene.is_active(peer)) continue;
    scene.runtime.monitor().raise(absl::StrCat("all_to_all on rank ", scene.runtime.rank(),
                                               " has rows for rank ", scene.members[peer],
                                               ", which has joined and would drop them"));
  }
  std::vector<std::int64_t> sizes = staged.sizes().vec();
  sizes[0] = c10::sum_integers(received);
  const at::Tensor whole = at::empty(sizes, staged.options());
  const Event arrived = scene.runtime.start(
      "all_to_all", {whole, staged},
      [&transport = scene.transport, incoming = as_bytes(whole.split_with_sizes(received)),
       outgoing = as_bytes(staged.split_with_sizes(sent))](Stream stream) {
        transport.all_to_all(stream, incoming, outgoing);
      });
  return {arrived, [whole, in_flight = staged, received, device = tensor.device()] {
            return whole.to(device).split_with_sizes(received);
          }};
}

Started run(const Scene& scene, const CollectiveCall& call, const at::Tensor& tensor,
            const at::Tensor& staged) {
  if (call.kind == CollectiveKind::kBroadcast) return broadcast(scene, tensor, staged, call.root);
  if (call.kind == CollectiveKind::kAllGather) return all_gather(scene, tensor, staged);
  if (call.kind == CollectiveKind::kAllToAll) return all_to_all(scene, tensor, staged);
  return reduce(scene, call, tensor, staged);
}

at::Tensor stage_parts(const std::vector<at::Tensor>& parts, c10::Device device) {
  std::vector<at::Tensor> staged;
  for (const at::Tensor& part : parts) {
    if (part.dtype() != parts[0].dtype() || part.sizes().slice(1) != parts[0].sizes().slice(1)) {
      throw Error(c10::str("all_to_all needs parts that differ only in their rows, unlike ",
                           parts[0].scalar_type(), parts[0].sizes(), " and ", part.scalar_type(),
                           part.sizes()));
    }
    staged.push_back(stage(part, device, /*copy=*/false));
  }
  return at::cat(staged);
}

// The sender's tally says what the tensor is: its dtype, its dimensions and their sizes.
std::unique_ptr<PendingResult> start_transfer(const std::shared_ptr<Runtime>& runtime, int from,
                                              int to, const std::string& description,
                                              at::Tensor staged, CallSite site) {
  Meeting meeting = Meeting::of(kOwner, CollectiveKind::kSend, description, from, to);
  meeting.members = {std::min(from, to), std::max(from, to)};
  meeting.needs_everyone = true;
  const bool sends = staged.defined();
  Tally mine;
  if (sends) {
    mine.append(static_cast<double>(staged.scalar_type()));
    mine.append(static_cast<double>(staged.dim()));
    for (const std::int64_t size : staged.sizes()) mine.append(static_cast<double>(size));
  }
  Event arrived;
  const auto transfer = [&](const Attendance& attendance) {
    if (!sends) {
      const std::vector<double> told =
          attendance.tally.values(2 + static_cast<std::size_t>(attendance.tally.values(2)[1]));
      staged = at::empty(std::vector<std::int64_t>(told.begin() + 2, told.end()),
                         at::dtype(static_cast<at::ScalarType>(told[0])).device(runtime->device()));
    }
    arrived = broadcast({*runtime, meeting, attendance}, staged, staged, from < to ? 0 : 1).arrived;
  };
  runtime->sequencer().meet(meeting, site, transfer, [&] { return mine; });
  return std::make_unique<PendingResult>(runtime, arrived, [staged, sends] {
    return sends ? std::vector<at::Tensor>() : std::vector{staged};
  });
}

class JoinedRank final : public Participant {
 public:
  explicit JoinedRank(Runtime& runtime) : runtime_(runtime) {}

  void attend(const Meeting& meeting, const Attendance& attendance) override {
    CollectiveCall call{static_cast<CollectiveKind>(meeting.kind)};
    if (call.kind == CollectiveKind::kBarrier) return;
    at::ScalarType dtype{};
    std::vector<std::int64_t> sizes;
    WireReader(meeting.arguments).read(call.op, call.root, dtype, sizes);
    const at::Tensor operand = at::empty(sizes, at::dtype(dtype).device(runtime_.device()));
    if (reduces(call.kind)) operand.fill_(identity(call.op, dtype));
    const Started started = run({runtime_, meeting, attendance}, call, operand, operand);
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
                                                const std::vector<int>& members,
                                                CollectiveCall call,
                                                const std::vector<at::Tensor>& tensors,
                                                CallSite site) {
  const Runtime::Lock lock = runtime->enter();
  const std::size_t size = members.empty() ? runtime->size() : members.size();
  const std::size_t rank = members.empty()
                               ? runtime->rank()
                               : std::ranges::find(members, runtime->rank()) - members.begin();
  const bool has_parts = call.kind == CollectiveKind::kAllToAll;
  if (has_parts && tensors.size() != size) {
    throw Error(
        absl::StrCat("all_to_all needs a part for each of ", size, " ranks, not ", tensors.size()));
  }
  if (has_parts && size > kMostRanksInAllToAll) {
    throw Error(
        absl::StrCat("all_to_all takes at most ", kMostRanksInAllToAll, " ranks, not ", size));
  }
  for (const at::Tensor& each : tensors) validate(call, each, static_cast<int>(size));

  const at::Tensor tensor = tensors.empty() ? at::Tensor() : tensors.front();
  at::Tensor staged;
  std::vector<std::int64_t> sizes;
  Tally rows;
  if (tensor.defined()) {
    staged = has_parts
                 ? stage_parts(tensors, runtime->device())
                 : stage(tensor, runtime->device(), call.kind == CollectiveKind::kReduceScatter);
    if (call.kind == CollectiveKind::kAllGather && staged.dim() == 0) staged = staged.unsqueeze(0);
    sizes = staged.sizes().vec();
  }
  if (has_parts || call.kind == CollectiveKind::kAllGather) {
    sizes[0] = 0;  // Ranks may differ in it.
    rows.append(0, rank * tensors.size());
    for (const at::Tensor& each : tensors)
      rows.append(each.dim() == 0 ? 1 : static_cast<double>(each.size(0)));
  }

  Meeting meeting = Meeting::of(kOwner, call.kind, describe(call, tensor), call.op, call.root,
                                tensor.defined() ? tensor.scalar_type() : at::kByte, sizes);
  meeting.members = members;
  if (!members.empty())
    absl::StrAppend(&meeting.description, " in the group {", absl::StrJoin(members, ", "), "}");
  Started started;
  const auto start = [&](const Attendance& attendance) {
    started = call.kind == CollectiveKind::kBarrier
                  ? Started{runtime->streams().record(Stream::kReduce),
                            [] { return std::vector<at::Tensor>(); }}
                  : run({*runtime, meeting, attendance}, call, tensor, staged);
  };
  runtime->sequencer().meet(meeting, site, start, [&] { return rows; });
  return std::make_unique<PendingResult>(runtime, std::move(started.arrived),
                                         std::move(started.deliver));
}

std::unique_ptr<PendingResult> start_send(const std::shared_ptr<Runtime>& runtime,
                                          const at::Tensor& tensor, int to, CallSite site) {
  const Runtime::Lock lock = runtime->enter();
  validate({CollectiveKind::kSend}, tensor, runtime->size());
  return start_transfer(
      runtime, runtime->rank(), to,
      c10::str("send(", tensor.scalar_type(), tensor.sizes(), ", to rank ", to, ")"),
      stage(tensor, runtime->device(), /*copy=*/false), site);
}

std::unique_ptr<PendingResult> start_receive(const std::shared_ptr<Runtime>& runtime, int from,
                                             CallSite site) {
  const Runtime::Lock lock = runtime->enter();
  return start_transfer(runtime, from, runtime->rank(),
                        absl::StrCat("receive(from rank ", from, ")"), {}, site);
}

void serve_user_collectives(Runtime& runtime) {
  const ParticipantId id = runtime.sequencer().add(std::make_shared<JoinedRank>(runtime));
  TORCH_INTERNAL_ASSERT(id == kOwner);
}

}  // namespace lockstep::internal
