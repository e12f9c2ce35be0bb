#include "lockstep/collectives/profiler.h"

#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/chrome_trace.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/collectives/runtime.h"
#include "lockstep/collectives/streams/timed_streams.h"
#include "lockstep/collectives/world_access.h"

namespace lockstep {
namespace internal {
namespace {

using Spans = std::vector<Timeline::Span>;

std::string encode_spans(const Spans& spans) {
  std::string bytes = encode(spans.size());
  for (const auto& [track, label, time] : spans)
    bytes += encode(track, label, time.begin, time.length);
  return bytes;
}

Spans decode_spans(const std::string& bytes) {
  WireReader reader(bytes);
  Spans spans(reader.next<std::size_t>());
  for (auto& [track, label, time] : spans) reader.read(track, label, time.begin, time.length);
  return spans;
}

// Returns what went wrong, on every rank.
std::string write_trace(Channel& channel, const Spans& mine, const std::filesystem::path& path) {
  std::ofstream file;
  int error = 0;
  const auto note_error = [&] {
    if (channel.rank() == 0 && !file && error == 0) error = errno != 0 ? errno : EIO;
  };
  if (channel.rank() == 0) file.open(path);
  note_error();
  ChromeTrace trace(file, mine.empty() ? 0 : mine.front().time.begin);
  // One rank at a time, which bounds the memory.
  for (int rank = 0; rank < channel.size(); ++rank) {
    const std::string theirs =
        channel.any(rank == channel.rank() ? encode_spans(mine) : "", "save_trace()");
    if (channel.rank() == 0) trace.add_rank(rank, decode_spans(theirs));
    note_error();
  }
  trace.finish();
  file.close();
  note_error();
  return channel.any(error == 0 ? ""
                                : absl::StrCat("cannot write the trace '", path.string(),
                                               "': ", std::generic_category().message(error)),
                     "save_trace()");
}

}  // namespace
}  // namespace internal

Profiler::Profiler(World world, const ProfilerOptions& options) : world_(std::move(world)) {
  internal::Runtime& runtime = internal::WorldAccess::runtime(world_);
  const internal::Runtime::Lock lock(runtime);
  if (runtime.timeline().is_on()) throw Error("this World has a Profiler already");
  runtime.timeline().start(internal::stopwatches_for(runtime.device()), options.trace());
}

Profiler::~Profiler() { internal::WorldAccess::runtime(world_).timeline().stop(); }

std::chrono::duration<double> Profiler::take_exposed_time() {
  return std::chrono::duration<double>(
      internal::WorldAccess::runtime(world_).timeline().take_waiting_seconds());
}

std::chrono::duration<double> Profiler::poll_exposed_time() {
  return std::chrono::duration<double>(
      internal::WorldAccess::runtime(world_).timeline().poll_waiting_seconds());
}

void Profiler::save_trace(const std::filesystem::path& path, CallSite site) {
  internal::Runtime& runtime = internal::WorldAccess::runtime(world_);
  if (!runtime.timeline().traces()) throw Error("save_trace() needs ProfilerOptions::trace");
  const internal::Runtime::Lock lock = runtime.enter();
  std::string error;
  runtime.sequencer().meet_to_create("save_trace()", site, [&] {
    runtime.streams().drain();
    const internal::Spans spans = runtime.timeline().spans();
    if (spans.size() == internal::Timeline::kMaxSpans) {
      TORCH_WARN("rank ", runtime.rank(), "'s trace has only its first ", spans.size(),
                 " tasks and waits");
    }
    error = internal::write_trace(runtime.channel(), spans, path);
  });
  if (!error.empty()) throw Error(error);
}

}  // namespace lockstep
