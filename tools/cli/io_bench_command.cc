#include "lockstep/tools/cli/commands.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "lockstep/offload/io/swap_file.h"
#include "lockstep/offload/memory.h"
#include "lockstep/tools/cli/flags.h"

namespace lockstep::internal::cli {
namespace {

constexpr const char* kHelp = R"(Usage: lockstep io-bench FOLDER [FLAG...]

Writes and reads a file in FOLDER with each of several AioOptions, and prints
the best for offloading. The file has no name, and nothing is left behind.)";

constexpr std::int64_t kMib = 1 << 20;
constexpr std::int64_t kMostBufferBytes = 256 * kMib;

struct Result {
  AioOptions options;
  double read;  // In GB/s.
  double write;

  // An optimizer step reads four values for every three that it writes.
  double step_time() const { return (4 / read) + (3 / write); }
};

class Bench {
 public:
  Bench(const std::string& folder, std::int64_t bytes)
      : file_(SwapFile::create(folder, {})),
        buffer_(allocate_pinned(std::min(bytes, kMostBufferBytes), at::kByte, std::nullopt)),
        bytes_(bytes) {
    file_->reserve(bytes, "this benchmark");
    // Some disks compress zeros.
    std::mt19937_64 random;
    std::ranges::generate(
        std::span(static_cast<std::uint64_t*>(buffer_.data_ptr()), buffer_.numel() / 8), random);
    // The first write to new space is slower than those of a run that is under way.
    speed(IoCall::kWrite, {});
  }

  double speed(IoCall call, const AioOptions& options) const {
    IoEngine engine(options);
    const auto start = std::chrono::steady_clock::now();
    for (std::int64_t done = 0; done < bytes_; done += buffer_.numel()) {
      const auto part = memory_of(buffer_).first(std::min(buffer_.numel(), bytes_ - done));
      engine.submit(call, file_->checked(), part, done).get();
    }
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    return static_cast<double>(bytes_) / time.count() / 1e9;
  }

 private:
  std::shared_ptr<SwapFile> file_;
  at::Tensor buffer_;
  std::int64_t bytes_;
};

void sweep(const Bench& bench) {
  absl::PrintF("block (KiB)  queue depth  parallelism  read (GB/s)  write (GB/s)\n");
  std::vector<Result> results;
  for (const int block_kib : {128, 1024, 4096}) {
    for (const int depth : {4, 32, 128}) {
      for (const int parallelism : {1, 4}) {
        const auto options =
            AioOptions().block_size(block_kib << 10).queue_depth(depth).parallelism(parallelism);
        const Result& result = results.emplace_back(Result{
            options, bench.speed(IoCall::kRead, options), bench.speed(IoCall::kWrite, options)});
        absl::PrintF("%11d  %11d  %11d  %11.2f  %12.2f\n", block_kib, depth, parallelism,
                     result.read, result.write);
        std::fflush(stdout);
      }
    }
  }
  const auto [options, read, write] = std::ranges::min(results, {}, &Result::step_time);
  absl::PrintF(
      "\nBest, at %.2f GB/s read and %.2f GB/s write:\n"
      "  lockstep::AioOptions().block_size(%d).queue_depth(%d).parallelism(%d)\n"
      "  --io_block_kib=%d --io_queue_depth=%d --io_parallelism=%d\n",
      read, write, options.block_size(), options.queue_depth(), options.parallelism(),
      options.block_size() >> 10, options.queue_depth(), options.parallelism());
}

}  // namespace

int io_bench_command(Arguments arguments) {
  int size_mib = 1024;
  Flags flags("io-bench", kHelp);
  flags.add_integer("--size_mib", "The file's size (default: 1024)", 1, 1 << 30, size_mib);
  if (const std::optional<std::string> folder = flags.parse_with_folder(arguments)) {
    sweep(Bench(*folder, size_mib * kMib));
  }
  return 0;
}

}  // namespace lockstep::internal::cli
