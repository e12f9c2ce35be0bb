#include "lockstep/examples/transformer/report/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace transformer {
namespace {

constexpr std::string_view kEraseRestOfLine = "\x1b[K";
// A line that wrapped on a narrow terminal could not be redrawn.
constexpr std::string_view kWrapOff = "\x1b[?7l";
constexpr std::string_view kWrapOn = "\x1b[?7h";
constexpr double kRedrawSeconds = 0.2;
constexpr double kMinPlainSeconds = 2;
constexpr double kMaxPlainSeconds = 60;

std::string format_duration(double exact_seconds) {
  const std::int64_t seconds = std::llround(exact_seconds);
  if (seconds < 60) return absl::StrFormat("%ds", seconds);
  if (seconds < 3600) return absl::StrFormat("%dm%02ds", seconds / 60, seconds % 60);
  return absl::StrFormat("%dh%02dm", seconds / 3600, seconds / 60 % 60);
}

std::string format_bytes(std::int64_t bytes) {
  const double mib = static_cast<double>(bytes) / (1 << 20);
  return mib < 1024 ? absl::StrFormat("%.0f MiB", mib) : absl::StrFormat("%.1f GiB", mib / 1024);
}

}  // namespace

bool stdout_is_terminal() {
  const char* through_launcher = std::getenv("LOCKSTEP_TERMINAL");
  return isatty(STDOUT_FILENO) != 0 ||
         (through_launcher != nullptr && std::string_view(through_launcher) == "1");
}

Progress::Progress(std::ostream& out, bool terminal, std::optional<std::int64_t> total_steps)
    : out_(out), terminal_(terminal), total_steps_(total_steps) {}

Progress::~Progress() {
  if (line_is_open_) out_ << '\n' << std::flush;
}

void Progress::show_step(const StepReport& report) {
  note_newly_joined(report);
  for (Span* span : {&whole_run_, &since_last_line_}) {
    ++span->steps;
    span->tokens += report.tokens;
    span->seconds += report.seconds;
  }
  if (!is_line_due(report.step)) return;
  if (terminal_ && report.step != total_steps_) {
    out_ << '\r' << kWrapOff << line(report) << kEraseRestOfLine << kWrapOn << std::flush;
    line_is_open_ = true;
  } else {
    note(line(report));
  }
  since_last_line_ = {};
}

void Progress::note(std::string_view text) {
  if (line_is_open_) out_ << '\r' << kEraseRestOfLine;
  line_is_open_ = false;
  out_ << text << '\n' << std::flush;
}

void Progress::note_newly_joined(const StepReport& report) {
  std::vector<int> ranks;
  std::ranges::set_difference(report.joined_ranks, joined_ranks_, std::back_inserter(ranks));
  joined_ranks_ = report.joined_ranks;
  if (ranks.empty()) return;
  const bool several = ranks.size() > 1;
  note(absl::StrCat(several ? "ranks " : "rank ", absl::StrJoin(ranks, ", "),
                    " ran out of data before step ", report.step,
                    several ? " and keep serving their shards" : " and keeps serving its shards"));
}

bool Progress::is_line_due(std::int64_t step) const {
  const double interval =
      terminal_ ? kRedrawSeconds
                : std::clamp(whole_run_.seconds / 10, kMinPlainSeconds, kMaxPlainSeconds);
  return whole_run_.steps == 1 || step == total_steps_ || since_last_line_.seconds >= interval;
}

std::string Progress::line(const StepReport& report) const {
  std::string step = absl::StrCat(report.step);
  std::string time_left;
  if (total_steps_) {
    const double step_seconds = whole_run_.seconds / static_cast<double>(whole_run_.steps);
    const auto steps_left = static_cast<double>(*total_steps_ - report.step);
    absl::StrAppend(&step, "/", *total_steps_);
    time_left = absl::StrCat("  ", format_duration(steps_left * step_seconds), " left");
  }
  std::string efficiency;
  if (report.active_ranks + std::ssize(report.joined_ranks) > 1) {
    efficiency = absl::StrFormat("  %.0f%% waiting", 100 * report.exposed_seconds / report.seconds);
  }
  if (report.utilisation)
    absl::StrAppendFormat(&efficiency, "  %.0f%% MFU", 100 * *report.utilisation);
  return absl::StrFormat("step %s  loss %.3f  %.0f tokens/s  %d/%d ranks  %s%s%s", step,
                         report.loss,
                         static_cast<double>(since_last_line_.tokens) / since_last_line_.seconds,
                         report.active_ranks, report.active_ranks + std::ssize(report.joined_ranks),
                         format_bytes(report.peak_memory_bytes), efficiency, time_left);
}

}  // namespace transformer
