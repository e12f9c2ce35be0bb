#include "lockstep/collectives/transport/pairwise_transport.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>
#include <utility>

#include "lockstep/collectives/transport/fragments.h"

namespace lockstep::internal {
namespace {

// A reduction passes pieces of this size through a few slots, so that each is added while it is
// still in cache and the next ones are on their way.
constexpr std::int64_t kPieceBytes = 2 << 20;
constexpr std::int64_t kSlots = 3;

using Transfers = std::vector<std::unique_ptr<Messenger::Transfer>>;

void wait_for(const Transfers& transfers) {
  for (const auto& transfer : transfers) transfer->wait();
}

at::Tensor tensor_at(const std::byte* data, std::int64_t bytes) {
  return at::from_blob(const_cast<std::byte*>(data), {bytes}, at::kByte);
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

  void reduce_scatter(Stream stream, const at::Tensor& whole, ReduceOp op) override {
    if (size() == 1) return;
    const Fragment all{0, static_cast<std::int64_t>(whole.nbytes()), whole.data_ptr()};
    reduce(stream, {&all, 1}, whole.numel(), part(whole, rank()), op, /*adds=*/false);
  }

  bool sums_fragments() const override { return size() > 1; }
  void sum_fragments(Stream stream, std::span<const Fragment> fragments, const at::Tensor& into,
                     bool adds) override {
    reduce(stream, fragments, into.numel() * size(), into, ReduceOp::kSum, adds);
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

  // In each turn, a rank sends one piece ahead and receives one from as far behind. So the peers'
  // values are added in a fixed order, and all ranks post a turn's transfers at the same point.
  void reduce(Stream stream, std::span<const Fragment> fragments, std::int64_t numel,
              const at::Tensor& into, ReduceOp op, bool adds) {
    const int peers = size() - 1;
    const auto start = [&](int owner) { return numel * owner / size() * into.element_size(); };
    const auto distance = [&](std::int64_t turn) { return 1 + static_cast<int>(turn % peers); };
    const auto offset = [&](std::int64_t turn) { return turn / peers * kPieceBytes; };
    const auto bytes = [&](std::int64_t turn, int owner) {
      return std::min(kPieceBytes, start(owner + 1) - start(owner) - offset(turn));
    };
    const auto arrival = [&](std::int64_t turn) { return scratch(stream, turn % kSlots); };
    const auto post = [&](std::int64_t turn) {
      Transfers transfers;
      if (const std::int64_t count = bytes(turn, rank()); count > 0) {
        transfers.push_back(messenger_->receive(stream, tensor_at(arrival(turn), count),
                                                members_[behind(distance(turn))]));
      }
      const int to = ahead(distance(turn));
      if (const std::int64_t count = bytes(turn, to); count > 0) {
        const std::int64_t begin = start(to) + offset(turn);
        const std::byte* piece = find_in_one_fragment(fragments, begin, count);
        if (piece == nullptr) {
          std::byte* packed = scratch(stream, kSlots + (turn % kSlots));
          read_fragments(fragments, begin, count, packed);
          piece = packed;
        }
        transfers.push_back(messenger_->send(stream, tensor_at(piece, count), members_[to]));
      }
      return transfers;
    };

    const PartReduction mine{fragments, start(rank()), into, op, adds, scratch(stream, 2 * kSlots)};
    const std::int64_t longest = start(size()) - start(size() - 1);
    const std::int64_t turns = (longest + kPieceBytes - 1) / kPieceBytes * peers;
    std::array<Transfers, kSlots> posted;
    for (std::int64_t next = 0, turn = 0; turn < turns; ++turn) {
      for (; next < std::min(turns, turn + kSlots); ++next) posted[next % kSlots] = post(next);
      wait_for(posted[turn % kSlots]);
      if (const std::int64_t count = bytes(turn, rank()); count > 0) {
        mine.take(offset(turn), {arrival(turn), arrival(turn) + count}, distance(turn) == 1,
                  distance(turn) == peers);
      }
    }
  }

  std::byte* scratch(Stream stream, std::int64_t slot) {
    at::Tensor& bytes = scratch_[static_cast<std::size_t>(stream)][slot];
    if (!bytes.defined()) bytes = at::empty({kPieceBytes}, at::kByte);
    return static_cast<std::byte*>(bytes.data_ptr());
  }

  std::shared_ptr<Messenger> messenger_;
  std::vector<int> members_;
  // For arrivals, for pieces that must be packed, and for a running total.
  std::array<std::array<at::Tensor, (2 * kSlots) + 1>, kStreamCount> scratch_;
};

}  // namespace

std::unique_ptr<Transport> make_pairwise_transport(std::shared_ptr<Messenger> messenger,
                                                   std::vector<int> members, int rank) {
  return std::make_unique<PairwiseTransport>(std::move(messenger), std::move(members), rank);
}

}  // namespace lockstep::internal
