// An event file is a list of records, each a protocol buffer of TensorFlow's Event. Only a few
// fields are needed, so they are encoded here.
#include "lockstep/examples/transformer/report/event_file.h"

#include <unistd.h>

#include <bit>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <system_error>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

enum WireType : std::uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };
enum EventField : std::uint8_t {
  kWallTime = 1,
  kStep = 2,
  kFileVersion = 3,
  kSummary = 5,
  kSessionLog = 7
};
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kSimpleValue = 2;
constexpr int kSessionStatus = 1;
constexpr int kSessionStart = 1;

template <typename Number>
std::string fixed(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, WireType type, std::string_view value) {
  return absl::StrCat(varint((number << 3) | type), type == kBytes ? varint(value.size()) : "",
                      value);
}

std::string scalar(std::string_view tag, double value) {
  return field(kSummaryValue, kBytes,
               field(kValueTag, kBytes, tag) +
                   field(kSimpleValue, kFixed32, fixed(static_cast<float>(value))));
}

std::string with_checksum(const std::string& bytes) {
  constexpr std::uint32_t kMask = 0xa282ead8;
  return bytes +
         fixed(std::rotr(static_cast<std::uint32_t>(absl::ComputeCrc32c(bytes)), 15) + kMask);
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

EventFile::EventFile(const std::filesystem::path& folder)
    : path_(folder / absl::StrCat("events.out.tfevents.",
                                  static_cast<std::int64_t>(seconds_since_1970()), ".lockstep.",
                                  getpid())) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail("cannot make the folder '", folder.string(), "': ", error.message());
  stream_.open(path_, std::ios::binary | std::ios::app);
  write_event(0, field(kFileVersion, kBytes, "brain.Event:2"));
}

void EventFile::resume_after(std::int64_t step) {
  write_event(step + 1,
              field(kSessionLog, kBytes, field(kSessionStatus, kVarint, varint(kSessionStart))));
}

void EventFile::write_step(const StepReport& report) {
  write_event(
      report.step,
      field(kSummary, kBytes,
            absl::StrCat(scalar("loss", report.loss),
                         scalar("tokens", static_cast<double>(report.tokens)),
                         scalar("active_ranks", report.active_ranks), scalar("lr", report.lr),
                         scalar("grad_norm", report.grad_norm), scalar("step_s", report.seconds),
                         scalar("exposed_s", report.exposed_seconds),
                         scalar("peak_memory_bytes", static_cast<double>(report.peak_memory_bytes)),
                         report.replica_traffic_bytes > 0
                             ? scalar("replica_traffic_bytes",
                                      static_cast<double>(report.replica_traffic_bytes))
                             : "",
                         report.utilisation ? scalar("mfu", *report.utilisation) : "",
                         report.routers ? scalar("router_loss", report.routers->loss) +
                                              scalar("expert_imbalance", report.routers->imbalance)
                                        : "")));
}

void EventFile::write_evaluation(std::int64_t step, double val_loss) {
  write_event(step, field(kSummary, kBytes, scalar("val_loss", val_loss)));
}

void EventFile::write_event(std::int64_t step, std::string_view content) {
  const std::string event = absl::StrCat(field(kWallTime, kFixed64, fixed(seconds_since_1970())),
                                         field(kStep, kVarint, varint(step)), content);
  stream_ << with_checksum(fixed<std::uint64_t>(event.size())) << with_checksum(event)
          << std::flush;
  if (!stream_) fail("cannot write event file '", path_.string(), "': ", std::strerror(errno));
}

}  // namespace transformer
