#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <limits>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/tools/cli/commands.h"
#include "lockstep/tools/cli/flags.h"
#include "lockstep/tools/cli/log_evidence.h"
#include "lockstep/tools/cli/log_file.h"

namespace lockstep::internal::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHelp = R"(Usage: lockstep logs FOLDER

Reads the logs of one job (*.log, *.out, *.err, *.txt, stdout and stderr), finds
the first real error, and sets it apart from the time-outs that follow it. In the
files of `lockstep run --log_dir`, only the latest run counts.
)";

constexpr std::size_t kLongestLine = 4096;
constexpr std::size_t kMostShown = 8;

struct Finding {
  Evidence evidence;
  int attempt;
  std::string time;  // Empty if the log has none.
  std::optional<int> writer;
  std::string place;
  std::string text;

  // A rank that tells of its own failure is a witness.
  Standing standing() const {
    const bool is_own =
        evidence.standing == Standing::kHearsay && writer && writer == evidence.about;
    return is_own ? Standing::kCause : evidence.standing;
  }
};

struct Log {
  std::optional<int> rank;     // Or its launcher's first.
  std::optional<int> ranks{};  // In its latest run, if it says.
  std::vector<Finding> findings{};
};

bool is_log(const fs::path& path) {
  const std::set<fs::path> known = {".log", ".out", ".err", ".txt", "stdout", "stderr"};
  return known.contains(path.extension()) || known.contains(path.filename());
}

// From rank-3.log, or Open MPI's rank.3/stderr. torchrun's folders count within one host only.
std::optional<int> rank_of(const fs::path& relative) {
  std::string name = relative.native();
  std::ranges::replace(name, '.', '-');
  return number_after(name, "rank");
}

// Control characters go, and with them the zeros of UTF-16.
bool read_line(std::istream& stream, std::string& line) {
  std::array<char, kLongestLine> buffer{};
  stream.getline(buffer.data(), buffer.size());
  const std::streamsize count = stream.gcount();
  if (stream.fail() && !stream.eof() && count > 0) {
    stream.clear();
    stream.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  line.assign(buffer.data(), count);
  std::erase_if(line, [](char c) { return absl::ascii_iscntrl(c) && c != '\t'; });
  for (const std::string_view mark : {"\xEF\xBB\xBF", "\xFF\xFE", "\xFE\xFF"}) {
    if (line.starts_with(mark)) line.erase(0, mark.size());
  }
  return count > 0;
}

std::string take_stamp(std::string& line) {
  if (line.size() < kStampLength || line[10] != 'T' || line.compare(kStampLength - 2, 2, "Z ") != 0)
    return "";
  std::string stamp = line.substr(0, kStampLength - 1);
  line.erase(0, kStampLength);
  return stamp;
}

// Of each writer, attempt and standing, only the first finding is kept.
Log read_log(const fs::path& path, const fs::path& relative) {
  std::ifstream stream(path, std::ios::binary);
  if (!stream)
    throw CommandError(absl::StrCat("cannot read '", path.string(), "': ", std::strerror(errno)));
  Log log{rank_of(relative) ? rank_of(relative) : number_after(relative.native(), "launcher")};
  int attempt = number_after(relative.native(), "attempt").value_or(0);
  std::set<std::tuple<std::optional<int>, int, Standing, Fault>> seen;
  std::string line;
  for (std::int64_t number = 1; read_line(stream, line); ++number) {
    const std::string time = take_stamp(line);
    if (line.starts_with(kAttemptMark)) {
      attempt = number_after(line, kAttemptMark).value_or(0);
      if (attempt > 0) continue;
      log = {log.rank, number_after(line, "ranks:")};
      seen.clear();
    }
    const std::optional<Evidence> evidence = weigh(line);
    if (!evidence) continue;
    const std::optional<int> writer =
        line.starts_with("[rank") ? number_after(line, "rank") : rank_of(relative);
    if (!seen.emplace(writer, attempt, evidence->standing, evidence->fault).second) continue;
    log.findings.push_back({*evidence, attempt, time, writer,
                            absl::StrCat(relative.native(), ":", number),
                            std::string(absl::StripAsciiWhitespace(line))});
  }
  return log;
}

std::vector<Log> read_logs(const fs::path& folder) {
  std::error_code error;
  if (fs::is_regular_file(folder, error)) return {read_log(folder, folder.filename())};
  const fs::recursive_directory_iterator listing(folder, error);
  if (error)
    throw CommandError(absl::StrCat("cannot read '", folder.string(), "': ", error.message()));
  std::set<fs::path> paths;
  for (const fs::directory_entry& entry : listing) {
    if (entry.is_regular_file(error) && is_log(entry.path())) paths.insert(entry.path());
  }
  if (paths.empty())
    throw CommandError(absl::StrCat("there are no logs in '", folder.string(), "'"));
  std::vector<Log> logs;
  for (const fs::path& path : paths)
    logs.push_back(read_log(path, path.lexically_relative(folder)));
  // With `lockstep sbatch`, what Slurm itself says is beside the folder.
  const fs::path beside =
      fs::path(folder.has_filename() ? folder : folder.parent_path()).concat(".out");
  if (fs::is_regular_file(beside, error)) logs.push_back(read_log(beside, beside.filename()));
  return logs;
}

// An earlier run with more ranks leaves files that the latest has not touched.
std::vector<Finding> latest_findings(const std::vector<Log>& logs) {
  const auto first =
      std::ranges::find_if(logs, [](const Log& log) { return log.rank == 0 && log.ranks; });
  std::vector<Finding> findings;
  for (const Log& log : logs) {
    const bool is_stale = first != logs.end() && log.ranks && log.rank >= first->ranks;
    if (!is_stale) findings.insert(findings.end(), log.findings.begin(), log.findings.end());
  }
  return findings;
}

void print_cause(const Finding& first) {
  const std::optional<int> rank = first.evidence.about ? first.evidence.about : first.writer;
  const bool is_guess = first.standing() >= Standing::kSymptom;
  std::cout << absl::StrCat(
      is_guess ? "No rank has an error of its own. The first sign" : "First error",
      rank && !is_guess ? absl::StrCat(", on rank ", *rank) : "", " (", first.place,
      first.time.empty() ? "" : ", ", first.time, "):\n  ", first.text,
      "\nKind: ", name_of(first.evidence.fault), "\n  ", advice_for(first.evidence.fault), "\n");
}

void print_others(std::string_view title, const std::vector<std::string>& places) {
  if (places.empty()) return;
  const std::size_t shown = std::min(places.size(), kMostShown);
  std::cout << absl::StrCat(
      title, ": ", absl::StrJoin(std::span(places).first(shown), ", "),
      shown < places.size() ? absl::StrCat(" and ", places.size() - shown, " more") : "", "\n");
}

void report(std::vector<Finding> findings) {
  // A killed rank says nothing, and its launcher says so last. So time counts only among equals.
  std::ranges::stable_sort(findings, {}, [](const Finding& each) {
    return std::tuple(each.attempt, each.standing(), each.time.empty(), each.time,
                      each.evidence.fault == Fault::kOther);
  });
  const Finding& first = findings.front();
  print_cause(first);
  std::vector<std::string> followed;
  std::vector<std::string> separate;
  for (const Finding& other : std::span(findings).subspan(1)) {
    if (other.standing() == Standing::kCause) {
      separate.push_back(absl::StrCat(other.place, " (", name_of(other.evidence.fault),
                                      other.attempt != first.attempt ? ", after a restart)" : ")"));
    } else if (other.standing() != Standing::kExit) {
      followed.push_back(other.place);
    }
  }
  print_others("Time-outs and reports that only followed", followed);
  print_others("Later errors", separate);
}

}  // namespace

int logs_command(Arguments arguments) {
  const std::optional<std::string> folder = Flags("logs", kHelp).parse_with_folder(arguments);
  if (!folder) return 0;
  const std::vector<Log> logs = read_logs(*folder);
  if (std::vector<Finding> findings = latest_findings(logs); !findings.empty()) {
    report(std::move(findings));
  } else {
    std::cout << absl::StrCat("No error in ", logs.size(),
                              logs.size() == 1 ? " log.\n" : " logs.\n");
  }
  return 0;
}

}  // namespace lockstep::internal::cli
