#include "lockstep/fsdp/engine/summary.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace lockstep::internal {
namespace {

// Units that follow each other, and whose flats read the same.
struct Run {
  std::string first;
  std::string last;
  int count;
  std::vector<std::string> rows;
};

std::int64_t elements_of(const Layout& layout, const Flat& flat) {
  std::int64_t elements = 0;
  for (const int parameter : flat.parameters) elements += layout.parameters[parameter].range.size();
  return elements;
}

std::string row_of(const Layout& layout, const Flat& flat) {
  return absl::StrFormat("%12d  %-8s  %-8s  %-8s  %14d  %14d", elements_of(layout, flat),
                         flat.fp8 ? "FP8" : c10::toString(flat.compute_dtype),
                         flat.trainable ? c10::toString(flat.reduce_dtype) : "frozen",
                         c10::toString(flat.master_dtype), flat.bytes(flat.compute_dtype),
                         flat.shard.bytes() + flat.rounded_shard.bytes());
}

std::vector<Run> runs_of(const Layout& layout) {
  std::vector<Run> runs;
  for (const Unit& unit : layout.units) {
    std::vector<std::string> rows;
    for (const int flat : unit.flats) rows.push_back(row_of(layout, layout.flats[flat]));
    if (runs.empty() || runs.back().rows != rows) {
      runs.push_back({unit.path.empty() ? "(root)" : unit.path, "", 0, rows});
    }
    runs.back().last = unit.path;
    ++runs.back().count;
  }
  return runs;
}

std::string label_of(const Run& run) {
  return run.count == 1 ? run.first
                        : absl::StrCat(run.first, " to ", run.last, " (", run.count, ", each)");
}

}  // namespace

std::string summarize(const ModelContext& context) {
  const Layout& layout = context.layout;
  const std::vector<Run> runs = runs_of(layout);
  int width = 5;
  for (const Run& run : runs) width = std::max(width, static_cast<int>(label_of(run).size()));

  std::string text = absl::StrFormat(
      "%s\n%-*s  %12s  %-8s  %-8s  %-8s  %14s  %14s\n", context.settings.describe_strategy(), width,
      "unit", "elements", "compute", "reduce", "master", "whole bytes", "bytes per rank");
  for (const Run& run : runs) {
    for (const std::string& row : run.rows) {
      absl::StrAppendFormat(&text, "%-*s  %s\n", width, label_of(run), row);
    }
  }
  std::int64_t elements = 0;
  std::int64_t whole = 0;
  std::int64_t owned = 0;
  for (const Flat& flat : layout.flats) {
    elements += elements_of(layout, flat);
    whole += flat.bytes(flat.compute_dtype);
    owned += flat.shard.bytes() + flat.rounded_shard.bytes();
  }
  absl::StrAppendFormat(&text, "%-*s  %12d  %28s  %14d  %14d\n", width, "total", elements, "",
                        whole, owned);
  return text;
}

}  // namespace lockstep::internal
