#include "lockstep/collectives/transport/pairwise_transport.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <utility>

namespace lockstep::internal {
namespace {

// A reduction receives pieces of this size into a few slots, so that each is added while it is
// still in cache and the next ones are on their way.
constexpr std::int64_t kPieceBytes = 2 << 20;
constexpr std::size_t kSlots = 3;

using Transfers = std::vector<std::unique_ptr<Messenger::Transfer>>;

void wait_for(const Transfers& transfers) {
  for (const auto& transfer : transfers) transfer->wait();
}

std::vector<at::Tensor> pieces_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  return tensor.split(kPieceBytes / tensor.element_size());
}

class PairwiseTransport final : public Transport {
 public:
  PairwiseTransport(std::shared_ptr<Messenger> messenger, std::vector<int> members, int rank)
      : Transport(rank, static_cast<int>(members.size())),
        messenger_(std::move(messenger)),
        members_(std::move(members)) {}

  void all_gather(Stream stream, const at::Tensor& whole) override {
    const at::Tensor mine = part(whole, rank());
    Transfers transfers;
    for (int distance = 1; distance < size(); ++distance) {
      const int from = behind(distance);
      if (const at::Tensor theirs = part(whole, from); theirs.numel() > 0) {
        transfers.push_back(messenger_->receive(stream, theirs, members_[from]));
      }
      if (mine.numel() > 0) {
        transfers.push_back(messenger_->send(stream, mine, members_[ahead(distance)]));
      }
    }
    wait_for(transfers);
  }

  // Adds the peers' values in a fixed order, whatever order they arrive in.
  void reduce_scatter(Stream stream, const at::Tensor& whole, ReduceOp op) override {
    if (size() == 1) return;
    Transfers sends;
    for (int distance = 1; distance < size(); ++distance) {
      for (const at::Tensor& piece : pieces_of(part(whole, ahead(distance)))) {
        sends.push_back(messenger_->send(stream, piece, members_[ahead(distance)]));
      }
    }

    const std::vector<at::Tensor> mine = pieces_of(part(whole, rank()));
    const std::size_t count = mine.size() * (size() - 1);
    const auto slot = [&](std::size_t i) {
      return scratch(stream, i % kSlots, mine[i % mine.size()]);
    };
    std::array<std::unique_ptr<Messenger::Transfer>, kSlots> receives;
    for (std::size_t posted = 0, added = 0; added < count; ++added) {
      for (; posted < std::min(count, added + kSlots); ++posted) {
        const int from = behind(1 + static_cast<int>(posted / mine.size()));
        receives[posted % kSlots] = messenger_->receive(stream, slot(posted), members_[from]);
      }
      receives[added % kSlots]->wait();
      combine(mine[added % mine.size()], slot(added), op);
    }
    wait_for(sends);
  }

  void all_reduce(Stream stream, const at::Tensor& tensor, ReduceOp op) override {
    reduce_scatter(stream, tensor, op);
    all_gather(stream, tensor);
  }

  // The ranks that have the tensor double in each pass.
  void broadcast(Stream stream, const at::Tensor& tensor, int root) override {
    if (tensor.numel() == 0) return;
    const int from_root = (rank() - root + size()) % size();
    for (int have = 1; have < size(); have *= 2) {
      if (from_root < have && from_root + have < size()) {
        messenger_->send(stream, tensor, members_[ahead(have)])->wait();
      } else if (from_root >= have && from_root < 2 * have) {
        messenger_->receive(stream, tensor, members_[behind(have)])->wait();
      }
    }
  }

  void all_to_all(Stream stream, const std::vector<at::Tensor>& incoming,
                  const std::vector<at::Tensor>& outgoing) override {
    Transfers transfers;
    for (int distance = 1; distance < size(); ++distance) {
      if (const int from = behind(distance); incoming[from].numel() > 0) {
        transfers.push_back(messenger_->receive(stream, incoming[from], members_[from]));
      }
      if (const int to = ahead(distance); outgoing[to].numel() > 0) {
        transfers.push_back(messenger_->send(stream, outgoing[to], members_[to]));
      }
    }
    incoming[rank()].copy_(outgoing[rank()]);
    wait_for(transfers);
  }

  void abort() override {
    if (messenger_) messenger_->abort();
  }

 private:
  int ahead(int distance) const { return (rank() + distance) % size(); }
  int behind(int distance) const { return (rank() - distance + size()) % size(); }

  at::Tensor scratch(Stream stream, std::size_t slot, const at::Tensor& like) {
    at::Tensor& bytes = scratch_[static_cast<std::size_t>(stream)][slot];
    if (!bytes.defined()) bytes = at::empty({kPieceBytes}, at::kByte);
    return bytes.view(like.scalar_type()).narrow(0, 0, like.numel());
  }

  std::shared_ptr<Messenger> messenger_;
  std::vector<int> members_;
  std::array<std::array<at::Tensor, kSlots>, kStreamCount> scratch_;
};

}  // namespace

std::unique_ptr<Transport> make_pairwise_transport(std::shared_ptr<Messenger> messenger,
                                                   std::vector<int> members, int rank) {
  return std::make_unique<PairwiseTransport>(std::move(messenger), std::move(members), rank);
}

}  // namespace lockstep::internal
