#include "lockstep/fsdp/checkpoint/loading/shard_reader.h"

#include <algorithm>
#include <functional>
#include <set>
#include <string>
#include <tuple>
#include <utility>

#include "lockstep/collectives/control/progress.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/transfer/redistribute.h"

namespace lockstep::internal {
namespace {

constexpr std::int64_t kPieceElements = 4 << 20;

// Up to this many, every rank may as well open them all, and spare the traffic.
constexpr std::size_t kFewFiles = 2;

}  // namespace

void ShardReader::add(const StoredTensor& tensor, bool transposed, int parameter, Slab owned,
                      std::int64_t first) {
  targets_.push_back({&tensor, transposed, parameter, std::move(owned), first});
}

void ShardReader::read_all() {
  require_same_targets();
  std::ranges::stable_sort(targets_, {}, [](const Target& target) {
    return std::tie(target.tensor->file, target.tensor->offset);
  });
  std::set<std::filesystem::path> files;
  for (const Target& target : targets_) files.insert(target.tensor->file);
  if (context_.runtime.size() == 1 || (files.size() <= kFewFiles && !store_.is_rank_zeros())) {
    read_own_parts();
  } else {
    read_and_send();
  }
}

void ShardReader::require_same_targets() const {
  std::string outline;
  for (const Target& target : targets_)
    outline +=
        encode(target.tensor->name, target.tensor->offset, target.transposed, target.parameter);
  const std::string mine = encode(std::hash<std::string>()(outline));
  if (context_.runtime.channel().any(mine, "a load") == mine) return;
  throw Error(
      "it would load other tensors than rank 0. All ranks need the same files and WeightOptions");
}

void ShardReader::cut(const Target& target, const Range& range, std::vector<Piece>& pieces) const {
  const std::int64_t most = is_stored_in_order(target) ? kPieceElements : range.size();
  for (std::int64_t begin = range.begin; begin < range.end; begin += most) {
    pieces.push_back({&target, {begin, std::min(begin + most, range.end)}});
  }
}

void ShardReader::read_own_parts() const {
  std::vector<Piece> pieces;
  for (const Target& target : targets_)
    cut(target,
        context_.layout.part_of(target.parameter, context_.runtime.rank())
            .range.within(target.range()),
        pieces);
  for (const Piece& piece : pieces) {
    const Part mine = own_part(piece);
    const Slab slab = own_slab(piece);
    const bool needs_no_copy = slab.tier() == Tier::kDevice && slab.memory().is_cpu() &&
                               !mine.box.is_cut() && slab.dtype() == piece.target->tensor->dtype &&
                               is_stored_in_order(*piece.target);
    if (needs_no_copy) {
      store_.read_into(slab.memory(), *piece.target->tensor,
                       piece.range.begin - piece.target->first);
    } else if (slab.numel() > 0) {
      context_.offloader->store(Stream::kCompute, slab,
                                Part{{}, piece.range}.extract(mine, read(piece)).to(slab.dtype()));
    }
    report_progress();
  }
}

// By reader. A piece goes to the one in whose share of all the bytes its middle lies.
std::vector<std::vector<ShardReader::Piece>> ShardReader::deal() const {
  std::vector<Piece> pieces;
  double total = 0;
  for (const Target& target : targets_) {
    cut(target, target.range(), pieces);
    total += static_cast<double>(target.tensor->numel());
  }
  std::vector<std::vector<Piece>> hands(store_.is_rank_zeros() ? 1 : context_.runtime.size());
  double done = 0;
  for (const Piece& piece : pieces) {
    const auto size = static_cast<double>(piece.range.size());
    hands[static_cast<std::size_t>((done + (size / 2)) / total * static_cast<double>(hands.size()))]
        .push_back(piece);
    done += size;
  }
  return hands;
}

void ShardReader::read_and_send() const {
  Runtime& runtime = context_.runtime;
  const std::vector<std::vector<Piece>> hands = deal();
  const std::size_t rounds = std::ranges::max(hands, {}, &std::vector<Piece>::size).size();
  for (std::size_t round = 0; round < rounds; ++round) {
    std::vector<const Piece*> pieces;
    std::vector<Transfer> transfers;
    for (int reader = 0; reader < std::ssize(hands); ++reader) {
      if (round >= hands[reader].size()) continue;
      const Piece& piece = *pieces.emplace_back(&hands[reader][round]);
      const Part all{{}, piece.range};
      // Now, so that all ranks read at once.
      at::Tensor values = reader == runtime.rank() ? read(piece) : at::Tensor();
      transfers.push_back(
          {{{reader, all}},
           [this, &piece, all](int rank) {
             return context_.layout.part_of(piece.target->parameter, rank).overlap(all);
           },
           piece.target->tensor->dtype,
           [values = std::move(values)] { return values; }});
    }
    redistribute(runtime, runtime.transport(), transfers,
                 [&](std::size_t i, const at::Tensor& received) {
                   if (received.numel() == 0) return;
                   const Slab slab = own_slab(*pieces[i]);
                   context_.offloader->store(Stream::kCompute, slab, received.to(slab.dtype()));
                 });
    report_progress();
  }
}

bool ShardReader::is_stored_in_order(const Target& target) const {
  return !target.transposed && context_.layout.parameters[target.parameter].is_row_major();
}

at::Tensor ShardReader::read(const Piece& piece) const {
  const Target& target = *piece.target;
  const Range range{piece.range.begin - target.first, piece.range.end - target.first};
  if (is_stored_in_order(target)) return store_.read(*target.tensor, range);
  const at::Tensor whole = store_.read_whole(*target.tensor, target.transposed);
  const Parameter& parameter = context_.layout.parameters[target.parameter];
  return range.view(parameter.is_row_major() ? whole.flatten() : parameter.elements_of(whole),
                    {0, whole.numel()});
}

Part ShardReader::own_part(const Piece& piece) const {
  return context_.layout.part_of(piece.target->parameter, context_.runtime.rank())
      .overlap({{}, piece.range});
}

Slab ShardReader::own_slab(const Piece& piece) const {
  const Part owned = context_.layout.part_of(piece.target->parameter, context_.runtime.rank());
  const Part mine = own_part(piece);
  return piece.target->owned.narrow(owned.count_before(mine), mine.size());
}

}  // namespace lockstep::internal
