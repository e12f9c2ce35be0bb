#include "lockstep/collectives/launch/secret.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/file_descriptor.h"

namespace lockstep::internal {
namespace {

constexpr std::size_t kTokenBytes = 16;
constexpr std::size_t kMaxSecretBytes = 4096;
// Another rank may have made the file, and not yet written it.
constexpr int kLooks = 100;
constexpr std::chrono::milliseconds kPause{50};

[[noreturn]] void fail(const std::filesystem::path& path, const std::string& why) {
  throw Error(absl::StrCat("cannot use '", path.string(), "' as the job's secret: ", why, ". Set ",
                           kSecretVariable, ", or another ", kSecretFileVariable));
}

[[noreturn]] void fail_with_errno(const std::filesystem::path& path) {
  fail(path, std::generic_category().message(errno));
}

void make_if_missing(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::exists(path, error)) return;
  std::filesystem::create_directories(path.parent_path(), error);
  const FileDescriptor file(
      open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (file.get() < 0 && errno == EEXIST) return;
  const std::string line = random_token() + "\n";
  if (file.get() < 0 || write(file.get(), line.data(), line.size()) != std::ssize(line)) {
    fail_with_errno(path);
  }
}

std::string read_secret(const std::filesystem::path& path) {
  for (int look = 0; look < kLooks; ++look) {
    const FileDescriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    std::string text(kMaxSecretBytes, '\0');
    const ssize_t count = file.get() < 0 ? -1 : read(file.get(), text.data(), text.size());
    if (count < 0) fail_with_errno(path);
    text.resize(count);
    absl::StripAsciiWhitespace(&text);
    if (!text.empty()) return text;
    std::this_thread::sleep_for(kPause);
  }
  fail(path, "it is empty");
}

}  // namespace

std::string random_token() {
  std::string bytes(kTokenBytes, '\0');
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    throw Error("the system gives no random bytes: " + std::generic_category().message(errno));
  }
  return absl::BytesToHexString(bytes);
}

std::string secret_from_environment() {
  const char* secret = std::getenv(kSecretVariable);
  if (secret != nullptr && *secret != '\0') return secret;
  const char* path = std::getenv(kSecretFileVariable);
  if (path == nullptr || *path == '\0') return "";
  make_if_missing(path);
  return read_secret(path);
}

}  // namespace lockstep::internal
