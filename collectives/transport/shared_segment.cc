#include "lockstep/collectives/transport/shared_segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

[[noreturn]] void throw_errno(const std::string& what) {
  throw Error(absl::StrCat(what, ": ", std::generic_category().message(errno)));
}

FileDescriptor create(const std::string& name, std::size_t bytes) {
  const std::string what = absl::StrCat("cannot allocate ", bytes >> 20U, " MiB of shared memory");
  // Going over this limit would be a signal, not an error.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    throw Error(what + ": it is over the limit on the size of files (ulimit -f)");
  }
  FileDescriptor file(memfd_create(name.c_str(), MFD_CLOEXEC));
  if (file.get() < 0 || fchmod(file.get(), S_IRUSR | S_IWUSR) != 0) throw_errno(what);
  // Allocated now, since running out at the first touch would be a SIGBUS.
  while (fallocate(file.get(), 0, 0, static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) throw_errno(what);
  }
  return file;
}

FileDescriptor reopen(int owner, const std::string& path, const std::string& name) {
  // On another host, or in another container, the path leads to something else.
  std::error_code ignored;
  if (!std::filesystem::read_symlink(path, ignored).string().starts_with("/memfd:" + name)) {
    throw Error(absl::StrCat("cannot see rank ", owner,
                             "'s memory, so it has another host, container or user"));
  }
  FileDescriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (file.get() < 0) throw_errno(absl::StrCat("cannot open rank ", owner, "'s shared memory"));
  return file;
}

std::shared_ptr<std::byte> map(const FileDescriptor& file, std::size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) throw_errno("cannot map shared memory");
  madvise(data, bytes, MADV_DONTFORK);  // Or a child that outlives the job would keep it.
  return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
}

}  // namespace

SharedSegment share_memory(Channel& channel, int first, std::size_t bytes,
                           std::string_view purpose) {
  SharedSegment segment;
  const auto attempt = [&](auto step) {
    try {
      step();
    } catch (const Error& error) {
      segment.why_none = absl::StrCat("rank ", channel.rank(), " ", error.what_without_backtrace());
    }
  };
  FileDescriptor file;
  std::string offer;
  if (channel.rank() == first && bytes > 0) {
    attempt([&] {
      std::random_device entropy;
      const std::string name = absl::StrCat("lockstep-", entropy(), "-", entropy());
      file = create(name, bytes);
      offer = encode(first, absl::StrCat("/proc/", getpid(), "/fd/", file.get()), name);
    });
  }
  const std::string offers = channel.concatenate(std::move(offer), purpose);
  for (WireReader reader(offers); !reader.is_at_end();) {
    int owner = 0;
    std::string path;
    std::string name;
    reader.read(owner, path, name);
    if (owner != first) continue;
    attempt([&] {
      if (channel.rank() != first) file = reopen(first, path, name);
      segment.memory = map(file, bytes);
    });
  }
  segment.why_none = channel.any(segment.why_none, purpose);
  if (!segment.why_none.empty()) segment.memory.reset();
  return segment;
}

}  // namespace lockstep::internal
