#include "lockstep/fsdp/checkpoint/saving/saver.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <functional>
#include <utility>

#include <map>
#include <optional>
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/collectives/control/progress.h"
#include "lockstep/fsdp/transfer/assemble.h"
#include "lockstep/fsdp/transfer/redistribute.h"

namespace lockstep::internal {
namespace {

constexpr std::int64_t kPieceBytes = 16 << 20;

// Elements of an entry, in the order of its memory.
struct Piece {
  const ShardedEntry* entry;
  Range range;
};

// By writer, the entries of one kind, with the widest dtype first so that all are aligned.
using Hands = std::vector<std::vector<const ShardedEntry*>>;

// The rank that owns most of an entry, so that least of it travels, unless that would give the rank
// more than its `share` of the bytes. Among equals, the one with least to write.
int writer_of(const ShardedEntry& entry, const std::vector<std::int64_t>& loads,
              std::int64_t share) {
  const std::int64_t bytes = entry.info().bytes();
  const auto merit = [&](int rank) {
    const bool has_room = loads[rank] + bytes <= share;
    const Part owned = entry.context->layout.part_of(entry.parameter, rank);
    return std::pair(has_room ? owned.overlap({{}, entry.range()}).size() : 0, -loads[rank]);
  };
  auto best = std::pair(merit(0), 0);
  for (int rank = 1; rank < std::ssize(loads); ++rank) {
    if (const auto theirs = merit(rank); theirs > best.first) best = {theirs, rank};
  }
  return best.second;
}

Hands deal(const std::vector<ShardedEntry>& entries, bool weights, int ranks) {
  std::vector<const ShardedEntry*> chosen;
  for (const ShardedEntry& entry : entries) {
    if (entry.is_weight == weights) chosen.push_back(&entry);
  }
  std::ranges::stable_sort(chosen, std::greater(),
                           [](const auto* entry) { return entry->info().bytes(); });
  Hands hands(ranks);
  std::vector<std::int64_t> loads(ranks);
  std::int64_t total = 0;
  for (const ShardedEntry* entry : chosen) total += entry->info().bytes();
  for (const ShardedEntry* entry : chosen) {
    const int writer = writer_of(*entry, loads, total / ranks);
    loads[writer] += entry->info().bytes();
    hands[writer].push_back(entry);
  }
  for (auto& hand : hands) {
    std::ranges::stable_sort(hand, std::greater(), [](const auto* entry) {
      return c10::elementSize(entry->info().dtype);
    });
  }
  return hands;
}

// A tensor in another memory format must be whole to be put in order.
std::vector<Piece> pieces_of(const std::vector<const ShardedEntry*>& hand) {
  std::vector<Piece> pieces;
  for (const ShardedEntry* entry : hand) {
    const Range range = entry->range();
    const std::int64_t most =
        entry->shapes().is_row_major() ? kPieceBytes / entry->owned.element_size() : range.size();
    for (std::int64_t begin = range.begin; begin < range.end; begin += most) {
      pieces.push_back({entry, {begin, std::min(begin + most, range.end)}});
    }
  }
  return pieces;
}

// Collective. Gives each rank the piece that `wanted` names for it, from the ranks with which it
// has one copy of the model. Returns this rank's on the host, as it is stored.
at::Tensor send_to_writers(Runtime& runtime, const std::vector<const Piece*>& wanted) {
  std::map<ParticipantId, std::vector<int>> writers_by_model;
  for (int writer = 0; writer < runtime.size(); ++writer) {
    if (wanted[writer] != nullptr)
      writers_by_model[wanted[writer]->entry->context->id].push_back(writer);
  }
  at::Tensor mine;
  for (const auto& [model, writers] : writers_by_model) {
    ModelContext& context = *wanted[writers.front()]->entry->context;
    std::vector<Transfer> transfers;
    std::optional<std::size_t> own;
    for (const int writer : writers) {
      const auto member = std::ranges::find(context.copy_ranks, writer);
      if (member == context.copy_ranks.end()) continue;
      if (writer == runtime.rank()) own = transfers.size();
      const auto& [entry, range] = *wanted[writer];
      transfers.push_back(from_shards(context, entry->parameter, entry->owned, range,
                                      static_cast<int>(member - context.copy_ranks.begin())));
    }
    redistribute(runtime, context.copy_group, transfers,
                 [&](std::size_t i, const at::Tensor& received) {
                   if (i == own) mine = received.cpu();
                 });
    if (!own) continue;
    const Parameter& shapes = wanted[runtime.rank()]->entry->shapes();

    if (!shapes.is_row_major()) mine = shapes.in_whole_shape(mine).contiguous();
  }
  return mine;
}

// Puts `whole` into the order in which it must follow the hand.
at::Tensor header_of(const std::vector<const ShardedEntry*>& hand, std::vector<WholeEntry>& whole) {
  std::ranges::stable_sort(whole, std::greater(),
                           [](const WholeEntry& entry) { return entry.values.element_size(); });
  std::vector<TensorInfo> tensors;
  for (const ShardedEntry* entry : hand) tensors.push_back(entry->info());
  for (const auto& [name, values, is_weight] : whole)
    tensors.push_back({name, values.scalar_type(), values.sizes().vec()});
  return tensor_of_bytes(safetensors_header(tensors));
}

// Collective. Writes this rank's file of one kind: its hand, and then `whole`.
void write_file(Runtime& runtime, const Hands& hands, std::vector<WholeEntry> whole,
                const std::string& file, Draft& draft) {
  all_or_none(runtime, [&] {
    if (!file.empty()) draft.append(file, header_of(hands[runtime.rank()], whole));
  });

  std::vector<std::vector<Piece>> pieces;
  std::size_t rounds = 0;
  for (const auto& hand : hands) {
    rounds = std::max(rounds, pieces.emplace_back(pieces_of(hand)).size());
  }
  for (std::size_t round = 0; round < rounds; ++round) {
    std::vector<const Piece*> wanted;
    for (const auto& list : pieces) wanted.push_back(round < list.size() ? &list[round] : nullptr);
    at::Tensor piece = send_to_writers(runtime, wanted);
    report_progress();
    if (wanted[runtime.rank()] == nullptr) continue;
    const auto& [entry, range] = *wanted[runtime.rank()];
    if (entry->change) piece = entry->change(piece, range);
    draft.append(file, piece.to(entry->info().dtype), /*should_be_finite=*/true);
  }
  for (WholeEntry& entry : whole) {
    // A buffer may well hold infinities, as a mask does.
    if (entry.is_weight && !is_finite(entry.values) && entry.values.isnan().any().item<bool>()) {
      draft.note_not_finite();
    }
    draft.append(file, std::move(entry.values));
  }
}

// By writer; empty for one that has no weights to write.
std::vector<std::string> weight_files(const Hands& hands, int source, bool has_weights) {
  std::vector<int> writers;
  for (int rank = 0; rank < std::ssize(hands); ++rank) {
    if (!hands[rank].empty() || (rank == source && has_weights)) writers.push_back(rank);
  }
  std::vector<std::string> files(hands.size());
  for (std::size_t i = 0; i < writers.size(); ++i) {
    files[writers[i]] = writers.size() == 1 ? kWeightsName
                                            : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                                              i + 1, writers.size());
  }
  return files;
}

std::string index_of(const Hands& hands, const std::vector<std::string>& files, int source,
                     const std::vector<WholeEntry>& whole) {
  std::map<std::string, std::string> places;
  std::int64_t bytes = 0;
  for (std::size_t writer = 0; writer < hands.size(); ++writer) {
    for (const ShardedEntry* entry : hands[writer]) {
      places[entry->name] = files[writer];
      bytes += entry->info().bytes();
    }
  }
  for (const WholeEntry& entry : whole) {
    places[entry.name] = files[source];
    bytes += static_cast<std::int64_t>(entry.values.nbytes());
  }
  return safetensors_index(places, bytes);
}

// Only the weights, which other programs read.
std::vector<ShardedEntry> in_slices(const std::vector<ShardedEntry>& entries) {
  std::vector<ShardedEntry> sliced;
  for (const ShardedEntry& entry : entries) {
    const std::vector<Slice> slices =
        entry.is_weight ? slices_of(entry.shapes()) : std::vector<Slice>();
    if (slices.empty()) sliced.push_back(entry);
    for (const Slice& slice : slices) {
      sliced.push_back(entry);
      sliced.back().name = slice.name;
      sliced.back().slice = slice;
    }
  }
  return sliced;
}

void copy_to_host(std::vector<WholeEntry>& entries) {
  for (WholeEntry& entry : entries) {
    entry.values =
        at::empty(entry.values.sizes(), at::dtype(entry.values.dtype())).copy_(entry.values);
  }
}

}  // namespace

void write_contents(Runtime& runtime, Contents contents, int source, Draft& draft) {
  contents.sharded = in_slices(contents.sharded);
  // With all hidden, there is no file that transformers could take for a model.
  const bool has_weights = std::ranges::any_of(contents.sharded, &ShardedEntry::is_weight) ||
                           std::ranges::any_of(contents.shared, &WholeEntry::is_weight);
  all_or_none(runtime, [&] {
    if (!contents.is_source) contents.shared.clear();
    for (auto* list : {&contents.shared, &contents.per_rank, &contents.owned}) copy_to_host(*list);
  });
  std::vector<WholeEntry> weights;
  std::vector<WholeEntry> state = std::move(contents.owned);
  for (const WholeEntry& entry : contents.shared)
    (entry.is_weight ? weights : state).push_back(entry);
  for (const WholeEntry& entry : contents.per_rank) {
    state.push_back({rank_name(runtime.rank(), entry.name), entry.values});
  }

  const Hands hands = deal(contents.sharded, /*weights=*/true, runtime.size());
  const std::vector<std::string> names = weight_files(hands, source, has_weights);
  write_file(runtime, hands, weights, names[runtime.rank()], draft);
  if (contents.has_training_state) {
    write_file(runtime, deal(contents.sharded, /*weights=*/false, runtime.size()), std::move(state),
               absl::StrCat(kStateFolder, "/rank-", runtime.rank(), ".safetensors"), draft);
  }
  all_or_none(runtime, [&] {
    for (auto& [file, entries] : contents.tensor_files) {
      draft.append(file, header_of({}, entries));
      for (WholeEntry& entry : entries)
        draft.append(file, std::move(entry.values), /*should_be_finite=*/true);
    }
  });
  if (!contents.is_source) return;
  if (has_weights && names[source] != kWeightsName) {
    draft.append(kIndexName, tensor_of_bytes(index_of(hands, names, source, weights)));
  }
  for (const auto& [name, bytes] : contents.files) draft.append(name, tensor_of_bytes(bytes));
}

}  // namespace lockstep::internal
