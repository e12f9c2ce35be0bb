#include "lockstep/fsdp/transfer/redistribute.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <algorithm>

#include "lockstep/offload/memory.h"

namespace lockstep::internal {
namespace {

// Enough to keep many links busy at once.
constexpr std::size_t kMostTransfersInPairs = 16;

// A transfer, as this rank sees it. What it both has and wants is in `result` from the start.
struct Move {
  Move(const Transfer& transfer, int rank, c10::Device device)
      : transfer(transfer), wanted(transfer.wanted_by(rank)) {
    const auto own = std::ranges::find(transfer.sources, rank, &Transfer::Source::rank);
    if (own != transfer.sources.end()) {
      present = own->part;
      given = transfer.give().to(device, transfer.dtype);
    }
    const Part kept = present.overlap(wanted);
    if (kept.size() > 0 && kept.size() == wanted.size()) {
      result = present.extract(kept, given);
      return;
    }
    result = at::empty({wanted.size()}, at::dtype(transfer.dtype).device(device));
    if (kept.size() > 0) wanted.insert(kept, present.extract(kept, given), result);
  }

  const Transfer& transfer;
  Part wanted;
  Part present;
  at::Tensor given;
  at::Tensor result;
};

// Every rank receives each source's part, one at a time, and keeps what it wants of it.
void send_by_broadcasts(Runtime& runtime, Transport& group, const Move& move) {
  for (const auto& [root, part] : move.transfer.sources) {
    if (part.size() == 0) continue;
    const Part kept = part.overlap(move.wanted);
    if (root == group.rank()) {
      broadcast(runtime, group, move.given, root);
    } else if (kept.size() == part.size() && move.wanted.is_run(kept)) {
      broadcast(runtime, group, move.wanted.run(kept, move.result), root);
    } else {
      const at::Tensor values = move.result.new_empty({part.size()});
      broadcast(runtime, group, values, root);
      move.wanted.insert(kept, part.extract(kept, values), move.result);
    }
  }
}

// What goes to one rank, or comes from it, as one message.
at::Tensor message_of(const std::vector<at::Tensor>& pieces, c10::Device device) {
  if (pieces.empty()) return at::empty({0}, at::dtype(at::kByte).device(device));
  return pieces.size() == 1 ? pieces.front() : at::cat(pieces);
}

void send_in_pairs(Runtime& runtime, Transport& group, std::span<const Move> moves) {
  struct Arrival {
    const Move* move;
    Part part;
    at::Tensor values;
  };
  std::vector<std::vector<at::Tensor>> to(group.size());
  std::vector<std::vector<at::Tensor>> from(group.size());
  std::vector<Arrival> scattered;  // Those that are no run of their result.
  for (const Move& move : moves) {
    for (int peer = 0; move.present.size() > 0 && peer < group.size(); ++peer) {
      const Part sent = move.present.overlap(move.transfer.wanted_by(peer));
      if (peer == group.rank() || sent.size() == 0) continue;
      to[peer].push_back(as_bytes(move.present.extract(sent, move.given)));
    }
    for (const auto& [peer, part] : move.transfer.sources) {
      const Part received = part.overlap(move.wanted);
      if (peer == group.rank() || received.size() == 0) continue;
      if (move.wanted.is_run(received)) {
        from[peer].push_back(as_bytes(move.wanted.run(received, move.result)));
      } else {
        scattered.push_back({&move, received, move.result.new_empty({received.size()})});
        from[peer].push_back(as_bytes(scattered.back().values));
      }
    }
  }

  std::vector<at::Tensor> incoming;
  std::vector<at::Tensor> outgoing;
  for (int peer = 0; peer < group.size(); ++peer) {
    incoming.push_back(message_of(from[peer], runtime.device()));
    outgoing.push_back(message_of(to[peer], runtime.device()));
  }
  std::vector<at::Tensor> operands = incoming;
  operands.insert(operands.end(), outgoing.begin(), outgoing.end());
  runtime.communicate("redistribute", operands, [&group, incoming, outgoing](Stream stream) {
    group.all_to_all(stream, incoming, outgoing);
  });

  for (int peer = 0; peer < group.size(); ++peer) {
    if (from[peer].size() < 2) continue;
    std::int64_t begin = 0;
    for (const at::Tensor& piece : from[peer]) {
      begin += piece.copy_(incoming[peer].narrow(0, begin, piece.numel())).numel();
    }
  }
  for (const auto& [move, part, values] : scattered)
    move->wanted.insert(part, values, move->result);
}

}  // namespace

void redistribute(Runtime& runtime, Transport& group, std::span<const Transfer> transfers,
                  Deliver deliver) {
  const auto is_for_everyone = [&](const Transfer& transfer) {
    const Part first = transfer.wanted_by(0);
    for (int rank = 1; rank < group.size(); ++rank) {
      if (transfer.wanted_by(rank) != first) return false;
    }
    return true;
  };
  const bool broadcasts =
      group.pairs_take_memory() || std::ranges::all_of(transfers, is_for_everyone);
  const std::size_t most = broadcasts ? 1 : kMostTransfersInPairs;
  for (std::size_t first = 0; first < transfers.size(); first += most) {
    std::vector<Move> moves;
    for (const Transfer& transfer :
         transfers.subspan(first, std::min(most, transfers.size() - first))) {
      moves.emplace_back(transfer, group.rank(), runtime.device());
    }
    if (!broadcasts) {
      send_in_pairs(runtime, group, moves);
    } else if (group.size() > 1) {
      send_by_broadcasts(runtime, group, moves.front());
    }
    for (std::size_t i = 0; i < moves.size(); ++i) deliver(first + i, moves[i].result);
  }
}

at::Tensor redistribute(Runtime& runtime, Transport& group, const Transfer& transfer) {
  at::Tensor result;
  redistribute(runtime, group, {&transfer, 1},
               [&](std::size_t /*index*/, const at::Tensor& values) { result = values; });
  return result;
}

void broadcast(Runtime& runtime, Transport& group, const at::Tensor& tensor, int root) {
  runtime.communicate("broadcast", tensor, [&group, tensor, root](Stream stream) {
    group.broadcast(stream, tensor.view(-1), root);
  });
}

}  // namespace lockstep::internal
