#include "lockstep/tools/cli/log_evidence.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <initializer_list>
#include <string>

#include "absl/strings/ascii.h"

namespace lockstep::internal::cli {
namespace {

using Phrases = std::initializer_list<std::string_view>;

bool has_any(std::string_view text, Phrases phrases) {
  return std::ranges::any_of(phrases, [&](std::string_view phrase) {
    return text.find(phrase) != std::string_view::npos;
  });
}

std::optional<Fault> fault_in(std::string_view text) {
  if (has_any(text, {"out of memory", "out of host memory", "outofmemory", "bad_alloc",
                     "can't allocate memory", "cannot allocate memory", "oom-kill", "oom_kill",
                     "oomkilled", "alloc_failed", "cannot pin "})) {
    return Fault::kMemory;
  }
  if (has_any(text, {"shapes cannot be multiplied", "must match the size of tensor",
                     "size mismatch", "is invalid for input of size", "sizes of tensors must match",
                     "shape mismatch", "to match target batch_size", "expected input with shape",
                     "dimension out of range", "' with shape [", "ranks built different models",
                     "does not match the model", "doesn't match the broadcast shape"})) {
    return Fault::kShapes;
  }
  if (has_any(text, {"no space left", "disk quota", "' is damaged", "input/output error",
                     "read-only file system"})) {
    return Fault::kStorage;
  }
  if (has_any(text,
              {"cannot resolve the host", "cannot listen on", "no route to",
               "network is unreachable", "cannot reach rank", "did not connect to rank",
               "gloo_socket_ifname is", "address already in use", "is in use by something"})) {
    return Fault::kNetwork;
  }
  if (has_any(text, {" cancelled at ", "due to time limit", "due to preemption",
                     "due to node failure", "segmentation fault", "exited on signal",
                     "signal 9 (sigkill)", "signal 11 (sigsegv)", ": killed"}) ||
      (has_any(text, {"stopped by sig"}) && has_any(text, {"had to be killed"})) ||
      (has_any(text, {"failed first: it died of"}) &&
       !has_any(text, {"first: it died of sigabrt"}))) {
    return Fault::kKill;
  }
  return std::nullopt;
}

bool is_symptom(std::string_view text) {
  return has_any(
      text, {"timed out", "operation timeout", "was lost", "connection reset", "connection closed",
             "connection refused", "broken pipe", "did not arrive", "does not respond",
             "transfer was aborted", "lost touch with", "stopped answering", "nccl error",
             "ncclsystemerror", "ncclremoteerror", "failed to recv"});
}

bool is_error(std::string_view text) {
  return text.starts_with("train: ") || text.starts_with("lockstep: cannot") ||
         has_any(text,
                 {"] train: ", "what():", "error:", "exception:", "fatal:", "panic:", "assertion"});
}

}  // namespace

std::optional<Evidence> weigh(std::string_view line) {
  const std::string text = absl::AsciiStrToLower(absl::StripAsciiWhitespace(line));
  // The program went on after these.
  if (has_any(text,
              {"warning", "nccl info", "passed over a checkpoint", "a background save failed"}) ||
      text.starts_with("[w")) {
    return std::nullopt;
  }
  const auto blamed = [&](std::string_view verb) {
    const std::string_view before = std::string_view(text).substr(0, text.find(verb));
    return number_after(before.substr(std::min(before.rfind("rank "), before.size())), "rank");
  };
  const std::optional<Fault> fault = fault_in(text);
  if (has_any(text, {" is gone: "}))
    return {{Standing::kHearsay, Fault::kKill, blamed(" is gone: ")}};
  if (has_any(text, {" is busy or stuck"}))
    return {{Standing::kHearsay, Fault::kOther, blamed(" is busy or stuck")}};
  if (has_any(text, {" failed first: "})) {
    return {{fault ? Standing::kCause : Standing::kExit, fault.value_or(Fault::kOther),
             blamed(" failed first: ")}};
  }
  const std::optional<int> source =
      has_any(text, {" failed: "}) ? blamed(" failed: ") : std::nullopt;
  if (fault) return {{source ? Standing::kHearsay : Standing::kCause, *fault, source}};
  if (is_symptom(text)) return {{Standing::kSymptom, Fault::kNetwork}};
  if (has_any(text, {"exited with exit code", "childfailederror", "failed (exitcode", "srun: error",
                     "non-zero status"})) {
    return {{Standing::kExit, Fault::kOther}};
  }
  if (source) return {{Standing::kHearsay, Fault::kOther, source}};
  if (is_error(text)) return {{Standing::kCause, Fault::kOther}};
  return std::nullopt;
}

std::optional<int> number_after(std::string_view text, std::string_view word) {
  const std::size_t at = text.find(word);
  if (at == std::string_view::npos) return std::nullopt;
  text.remove_prefix(std::min(text.find_first_not_of(" -_=", at + word.size()), text.size()));
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() ? std::optional(number) : std::nullopt;
}

std::string_view name_of(Fault fault) {
  constexpr std::array kNames{"memory", "shapes",  "network",
                              "a kill", "storage", "the program's own"};
  return kNames.at(static_cast<std::size_t>(fault));
}

std::string_view advice_for(Fault fault) {
  constexpr std::array kAdvice{
      "Lower the micro-batch and accumulate more; then recompute; then offload. `lockstep plan` "
      "shows what fits.",
      "Check that every rank builds the same model, and that the data, the config and any "
      "checkpoint fit it.",
      "Check the addresses, ports and interface, and that every rank was started. Run `lockstep "
      "doctor` under the same launcher.",
      "A crash, the kernel's out-of-memory killer (see dmesg on that host), the scheduler or a "
      "person ended it.",
      "Check the file that it names, and the space and quota there.",
      "Read the lines around it."};
  return kAdvice.at(static_cast<std::size_t>(fault));
}

}  // namespace lockstep::internal::cli
