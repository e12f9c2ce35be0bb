#include "lockstep/fsdp/experts/expert_weights.h"

#include <algorithm>

namespace lockstep::internal {

void ExpertWeights::start(int unit) {
  const auto [entry, is_new] = units_.try_emplace(unit);
  if (!is_new) return;
  for (const int flat : context_.layout.units[unit].flats)
    context_.layout.flats[flat].storage->point_at(
        entry->second.wholes.emplace_back(pager_.gatherer().launch(flat)));
  entry->second.ready = context_.streams.record(Stream::kGather);
  std::int64_t& peak = context_.counters.peak_gathered_bytes;
  peak = std::max(peak, pager_.resident_bytes() + bytes());
}

void ExpertWeights::open(int unit) {
  context_.streams.wait(Stream::kCompute, units_.at(unit).ready, Edge::kGathered);
  for (const int flat : context_.layout.units[unit].flats)
    context_.layout.flats[flat].storage->set_open(true);
}

void ExpertWeights::finish(int unit) {
  if (context_.streams.is_checked())
    context_.streams.note("operator", {.reads = units_.at(unit).wholes});
  for (const int flat : context_.layout.units[unit].flats)
    context_.layout.flats[flat].storage->set_open(false);
  if (!context_.settings.units[unit].kept && context_.settings.pipeline.size() == 1) drop(unit);
}

void ExpertWeights::drop_all() {
  while (!units_.empty()) drop(units_.begin()->first);
}

std::int64_t ExpertWeights::bytes() const {
  std::int64_t total = 0;
  for (const auto& [unit, gathered] : units_) total += context_.layout.units[unit].bytes;
  return total;
}

void ExpertWeights::drop(int unit) {
  const Gathered gathered = std::move(units_.extract(unit).mapped());
  const Event last_use = context_.streams.record(Stream::kCompute);
  auto whole = gathered.wholes.begin();
  for (const int flat : context_.layout.units[unit].flats) {
    context_.layout.flats[flat].storage->point_at({});
    pager_.gatherer().release(flat, *whole++, Stream::kCompute, last_use);
  }
}

}  // namespace lockstep::internal
