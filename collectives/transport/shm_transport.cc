#include "lockstep/collectives/transport/shm_transport.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "absl/functional/function_ref.h"
#include "lockstep/collectives/transport/fragments.h"
#include "lockstep/kernels/streaming.h"

namespace lockstep::internal {
namespace {

constexpr int kAllPeers = -1;

// A slot's worth of what goes to, or comes from, a rank of the group.
struct Message {
  int peer;
  std::int64_t offset;
  std::int64_t bytes;
};
using Messages = std::vector<Message>;

std::byte* data_of(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }
std::int64_t bytes_of(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

// Cuts up each peer's bytes, and takes the peers in turn. If every rank lists its readers by
// distance ahead and its senders by distance behind, the earliest message that is not yet taken can
// always move, so slots never run out for good.
Messages interleave(const std::vector<int>& peers, absl::FunctionRef<std::int64_t(int)> bytes_for) {
  std::vector<std::int64_t> sizes;
  for (const int peer : peers) sizes.push_back(bytes_for(peer));
  const std::int64_t most = std::ranges::max(sizes);
  Messages messages;
  for (std::int64_t offset = 0; offset < most; offset += Mailbox::kSlotBytes) {
    for (std::size_t i = 0; i < peers.size(); ++i) {
      if (offset >= sizes[i]) continue;
      messages.push_back({peers[i], offset, std::min(Mailbox::kSlotBytes, sizes[i] - offset)});
    }
  }
  return messages;
}

Messages cut(int peer, const at::Tensor& tensor) {
  return interleave({peer}, [&](int /*peer*/) { return bytes_of(tensor); });
}

class ShmTransport final : public Transport {
 public:
  ShmTransport(std::shared_ptr<Mailboxes> mailboxes, std::vector<int> members, int rank)
      : Transport(rank, static_cast<int>(members.size())),
        mailboxes_(std::move(mailboxes)),
        members_(std::move(members)) {
    for (int distance = 1; distance < size(); ++distance) {
      ahead_.push_back((rank + distance) % size());
      behind_.push_back((rank - distance + size()) % size());
      others_.push_back(members_[ahead_.back()]);
    }
  }

  void all_gather(Stream stream, const at::Tensor& whole) override {
    all_gather_from(stream, whole, part(whole, rank()));
  }

  void all_gather_from(Stream stream, const at::Tensor& whole, const at::Tensor& mine) override {
    const auto place = [&](const Message& message, int owner) {
      return data_of(whole) + start(whole.numel(), whole, owner) + message.offset;
    };
    exchange(
        stream, cut(kAllPeers, mine),
        [&](const Message& message, std::byte* slot) {
          const std::byte* from = data_of(mine) + message.offset;
          std::byte* own = place(message, rank());
          if (own == from) {
            std::memcpy(slot, from, message.bytes);
          } else {
            kernels::stream_copy_twice(own, slot, from, message.bytes);
          }
        },
        interleave(behind_, [&](int peer) { return bytes_of(part(whole, peer)); }),
        [&](const Message& message, const std::byte* slot) {
          kernels::stream_copy(place(message, message.peer), slot, message.bytes);
        });
  }

  void reduce_scatter(Stream stream, const at::Tensor& whole, ReduceOp op) override {
    const Fragment all{0, bytes_of(whole), whole.data_ptr()};
    reduce(stream, {&all, 1}, whole.numel(), part(whole, rank()), op, /*adds=*/false);
  }

  bool sums_fragments() const override { return true; }
  void sum_fragments(Stream stream, std::span<const Fragment> fragments, const at::Tensor& into,
                     bool adds) override {
    reduce(stream, fragments, into.numel() * size(), into, ReduceOp::kSum, adds);
  }

  void all_reduce(Stream stream, const at::Tensor& tensor, ReduceOp op) override {
    reduce_scatter(stream, tensor, op);
    all_gather(stream, tensor);
  }

  void broadcast(Stream stream, const at::Tensor& tensor, int root) override {
    exchange(
        stream, rank() == root ? cut(kAllPeers, tensor) : Messages(),
        [&](const Message& message, std::byte* slot) {
          std::memcpy(slot, data_of(tensor) + message.offset, message.bytes);
        },
        rank() == root ? Messages() : cut(root, tensor),
        [&](const Message& message, const std::byte* slot) {
          std::memcpy(data_of(tensor) + message.offset, slot, message.bytes);
        });
  }

  void all_to_all(Stream stream, const std::vector<at::Tensor>& incoming,
                  const std::vector<at::Tensor>& outgoing) override {
    exchange(
        stream, interleave(ahead_, [&](int peer) { return bytes_of(outgoing[peer]); }),
        [&](const Message& message, std::byte* slot) {
          std::memcpy(slot, data_of(outgoing[message.peer]) + message.offset, message.bytes);
        },
        interleave(behind_, [&](int peer) { return bytes_of(incoming[peer]); }),
        [&](const Message& message, const std::byte* slot) {
          std::memcpy(data_of(incoming[message.peer]) + message.offset, slot, message.bytes);
        });
    incoming[rank()].copy_(outgoing[rank()]);
  }

  bool shares_memory() const override { return true; }

  void abort() override { mailboxes_->abort(); }

 private:
  // The byte at which `owner`'s part starts, among `numel` elements of `like`'s dtype.
  std::int64_t start(std::int64_t numel, const at::Tensor& like, int owner) const {
    return numel * owner / size() * like.element_size();
  }

  void reduce(Stream stream, std::span<const Fragment> fragments, std::int64_t numel,
              const at::Tensor& into, ReduceOp op, bool adds) {
    at::Tensor& scratch = scratch_[static_cast<std::size_t>(stream)];
    if (!scratch.defined()) scratch = at::empty({Mailbox::kSlotBytes}, at::kByte);
    const PartReduction mine{fragments,       start(numel, into, rank()), into, op, adds,
                             data_of(scratch)};
    exchange(
        stream,
        interleave(
            ahead_,
            [&](int peer) { return start(numel, into, peer + 1) - start(numel, into, peer); }),
        [&](const Message& message, std::byte* slot) {
          read_fragments(fragments, start(numel, into, message.peer) + message.offset,
                         message.bytes, slot);
        },
        interleave(behind_, [&](int /*peer*/) { return bytes_of(into); }),
        [&](const Message& message, const std::byte* slot) {
          mine.take(message.offset, {slot, slot + message.bytes}, message.peer == behind_.front(),
                    message.peer == behind_.back());
        });
  }

  // Sends and receives, each in order, whichever can go on.
  void exchange(Stream stream, const Messages& sends,
                absl::FunctionRef<void(const Message&, std::byte*)> fill, const Messages& receives,
                absl::FunctionRef<void(const Message&, const std::byte*)> drain) {
    Mailbox& mailbox = mailboxes_->of(stream);
    auto send = sends.begin();
    auto receive = receives.begin();
    while (send != sends.end() || receive != receives.end()) {
      const std::uint32_t ticket = mailbox.ticket();
      std::byte* empty = send == sends.end() ? nullptr : mailbox.free_slot();
      if (empty != nullptr) {
        fill(*send, empty);
        mailbox.post(send->peer == kAllPeers ? std::span(others_)
                                             : std::span(members_).subspan(send->peer, 1));
        ++send;
      }
      const std::byte* full =
          receive == receives.end() ? nullptr : mailbox.peek(members_[receive->peer]);
      if (full != nullptr) {
        drain(*receive, full);
        mailbox.take(members_[receive->peer]);
        ++receive;
      }
      if (empty == nullptr && full == nullptr) mailbox.wait(ticket);
    }
  }

  std::shared_ptr<Mailboxes> mailboxes_;
  std::vector<int> members_;
  std::vector<int> others_;  // Numbered like members_.
  std::vector<int> ahead_;
  std::vector<int> behind_;
  std::array<at::Tensor, kStreamCount> scratch_;
};

}  // namespace

Mailboxes::Mailboxes(std::shared_ptr<std::byte> memory, int rank, int ranks,
                     std::chrono::milliseconds timeout)
    : memory_(std::move(memory)),
      gather_(memory_.get(), rank, ranks, timeout),
      reduce_(memory_.get() + Mailbox::bytes_for(ranks), rank, ranks, timeout),
      team_(memory_.get() + (2 * Mailbox::bytes_for(ranks)), rank, ranks, timeout) {}

Mailbox& Mailboxes::of(Stream stream) {
  if (stream == Stream::kTeam) return team_;
  TORCH_INTERNAL_ASSERT(stream == Stream::kGather || stream == Stream::kReduce);
  return stream == Stream::kGather ? gather_ : reduce_;
}

void Mailboxes::abort() {
  gather_.abort();
  reduce_.abort();
  team_.abort();
}

std::unique_ptr<Transport> make_shm_transport(std::shared_ptr<Mailboxes> mailboxes,
                                              std::vector<int> members, int rank) {
  TORCH_INTERNAL_ASSERT(members.size() > 1);
  return std::make_unique<ShmTransport>(std::move(mailboxes), std::move(members), rank);
}

}  // namespace lockstep::internal
