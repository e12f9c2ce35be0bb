#include "lockstep/collectives/chrome_trace.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace lockstep::internal {
namespace {

// From Timeline::kSchedule on, and then in the order of Stream.
constexpr std::array kTracks{"pipeline",        "compute",       "Lockstep on the compute stream",
                             "gather",          "reduce",        "fetch",
                             "store",           "team",          "send forward",
                             "receive forward", "send backward", "receive backward"};

std::string dump(const nlohmann::json& event) {
  // Labels hold the names of users' modules and files.
  return event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

ChromeTrace::ChromeTrace(std::ostream& out, double origin) : out_(out), origin_(origin) {
  out_ << "{\"traceEvents\": [";
}

void ChromeTrace::add_rank(int rank, std::vector<Timeline::Span> spans) {
  const auto name = [&](const char* kind, std::size_t thread, const std::string& text) {
    write(dump(
        {{"ph", "M"}, {"name", kind}, {"pid", rank}, {"tid", thread}, {"args", {{"name", text}}}}));
  };
  const auto add = [&](int track, const char* category, const std::string& label, double begin,
                       double end) {
    // Rounded at both ends, so that neighbours do not come to overlap.
    const std::int64_t from = std::llround((begin - origin_) * 1e6);
    const std::int64_t to = std::llround((end - origin_) * 1e6);
    write(dump({{"ph", "X"},
                {"cat", category},
                {"name", label},
                {"pid", rank},
                {"tid", track - Timeline::kSchedule},
                {"ts", from},
                {"dur", to - from}}));
  };
  name("process_name", 0, absl::StrCat("rank ", rank));
  for (std::size_t i = 0; i < kTracks.size(); ++i) name("thread_name", i, kTracks[i]);

  std::ranges::stable_sort(spans, {}, [](const Timeline::Span& span) { return span.time.begin; });
  std::optional<double> computing_since;
  for (const auto& [track, label, time] : spans) {
    const double end = time.begin + time.length;
    if (track != Timeline::kWaits) {
      add(track, "task", label, time.begin, end);
      continue;
    }
    const double begin = std::max(time.begin, computing_since.value_or(time.begin));
    if (computing_since) add(track, "compute", "compute", *computing_since, begin);
    computing_since = std::max(begin, end);
    add(track, "wait", "wait for " + label, begin, *computing_since);
  }
}

void ChromeTrace::finish() { out_ << "\n]}\n"; }

void ChromeTrace::write(const std::string& event) {
  out_ << (std::exchange(is_empty_, false) ? "\n" : ",\n") << event;
}

}  // namespace lockstep::internal
