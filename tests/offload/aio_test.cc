#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/randint.h>
#include <fcntl.h>

#include <atomic>
#include <random>

#include "lockstep/offload/io/aio_handle.h"
#include "lockstep/offload/io/staged_io.h"
#include "lockstep/offload/memory.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using internal::IoCall;
using ::testing::HasSubstr;
using Aio = ScratchTest;

const std::vector<AioOptions>& backends() {
  static const std::vector<AioOptions> all = {
      AioOptions(), AioOptions().block_size(4096).queue_depth(3).parallelism(2),
      AioOptions().block_size(8192).io_uring(false), AioOptions().direct(false).queue_depth(1)};
  return all;
}

// In a process of its own, on the test's device. Returns what it printed.
std::string alone(const RankBody& body) {
  const std::vector<Outcome> outcomes =
      launch_world({.ranks = 1}, body, {.mode = StreamMode::kPlain});
  EXPECT_EQ(outcomes[0].exit_code, 0) << outcomes[0].output;
  return outcomes[0].output;
}

at::Tensor random_bytes(std::int64_t count) { return at::randint(256, {count}, at::kByte); }

std::string text_of(const at::Tensor& tensor) {
  const at::Tensor host = tensor.cpu();
  const std::span<char> memory = internal::memory_of(host);
  return {memory.begin(), memory.end()};
}

// Neighbouring requests are in flight together, and the C++ library is the witness.
void expect_exact(AioHandle handle, const fs::path& file, c10::Device device) {
  constexpr std::int64_t kBytes = 300'000;
  std::mt19937 random(1);
  for (const int shift : {0, 1, 512}) {
    const auto buffer = [&] {
      return pinned_empty({kBytes + shift}, at::kByte).to(device).slice(0, shift);
    };
    const at::Tensor source = buffer().copy_(random_bytes(kBytes));
    const at::Tensor copy = buffer().zero_();
    for (const bool writes : {true, false}) {
      for (std::int64_t at = 0; at < kBytes;) {
        const std::int64_t end =
            random() % 2 == 0 ? at + (random() % 9000) : (at / 4096 + 1 + random() % 9) * 4096;
        if (writes) {
          handle.write_async(source.slice(0, at, end), file, at);
        } else {
          handle.read_async(copy.slice(0, at, end), file, at);
        }
        at = end;
      }
      handle.wait();
    }
    EXPECT_TRUE(read_bytes(file) == text_of(source));
    EXPECT_TRUE(copy.equal(source));
  }
}

TEST_F(Aio, MovesAnySizeAtAnyOffsetAndAddress) {
  alone([&](const World& world) {
    for (const AioOptions& options : backends()) {
      expect_exact(aio_handle(options), folder_ / "a", world.device());
    }
  });
}

// On a GPU, by cuFile or else by staging.
TEST_F(Aio, SoDoesGpuDirectStorage) {
  std::cout << alone(
      [&](const World& world) { expect_exact(gds_handle(), folder_ / "a", world.device()); });
}

TEST_F(Aio, AndStagingThroughASmallBuffer) {
  alone([&](const World& world) {
    internal::IoEngine engine({});
    const auto file = std::make_shared<internal::IoFile>(
        internal::File(folder_ / "a", O_RDWR | O_CREAT), AioOptions());
    for (const int size : {0, 1, 8192, 8193, 70'001}) {
      const at::Tensor source = random_bytes(size).to(world.device());
      const at::Tensor copy = at::empty_like(source);
      transfer_staged(engine, IoCall::kWrite, file, source, 3, pinned_empty({16384}, at::kByte));
      transfer_staged(engine, IoCall::kRead, file, copy, 3, pinned_empty({8192}, at::kByte));
      EXPECT_TRUE(size == 0 || read_bytes(folder_ / "a").substr(3) == text_of(source));
      EXPECT_TRUE(copy.equal(source));
    }
  });
}

TEST_F(Aio, FinishesShortAndInterruptedCalls) {
  alone([&](const World&) {
    std::atomic<int> calls = 0;
    internal::set_io_fault([&](IoCall call, const fs::path&, std::size_t& bytes) {
      if (call != IoCall::kRead && call != IoCall::kWrite) return 0;
      const int turn = ++calls % 5;
      bytes = std::min<std::size_t>(bytes, turn == 1 ? 4096 : 777);
      return turn == 0 ? EINTR : 0;
    });
    for (const AioOptions& options : backends())
      expect_exact(aio_handle(options), folder_ / "a", at::kCPU);
  });
}

TEST_F(Aio, FallsBackAndSaysSoOnce) {
  const std::string output = alone([&](const World&) {
    internal::set_io_fault([](IoCall call, const fs::path& path, std::size_t&) {
      if (path == "io_uring") return EPERM;
      return call == IoCall::kReopen ? EINVAL : 0;
    });
    for (int i = 0; i < 2; ++i) expect_exact(aio_handle(), folder_ / "a", at::kCPU);
  });
  for (const char* notice :
       {"io_uring is unavailable (Operation not permitted)", "through the page cache"}) {
    EXPECT_THAT(output, HasSubstr(notice));
    EXPECT_EQ(output.find(notice), output.rfind(notice));
  }
}

TEST_F(Aio, ARequestIsAwaitedAloneAndHoldsItsTensor) {
  alone([&](const World&) {
    std::atomic<bool> may_go = false;
    internal::set_io_fault([&](IoCall call, const fs::path& path, std::size_t&) {
      if (call == IoCall::kWrite && path.filename() == "slow") may_go.wait(false);
      return 0;
    });
    AioHandle handle = aio_handle(AioOptions().io_uring(false));
    const AioRequest slow =
        handle.write_async(at::empty({1 << 20}, at::kByte).fill_('s'), folder_ / "slow");
    handle.write(at::empty({3}, at::kByte).fill_('q'), folder_ / "quick", 2);
    EXPECT_EQ(read_bytes(folder_ / "quick"), std::string("\0\0qqq", 5));
    EXPECT_FALSE(slow.is_done());
    may_go = true;
    may_go.notify_all();
    slow.wait();
    EXPECT_TRUE(read_bytes(folder_ / "slow") == std::string(1 << 20, 's'));
    // More than a process may have descriptors.
    for (int i = 0; i < 3000; ++i) handle.write_async(random_bytes(1), folder_ / "many", i);
    handle.wait();
    EXPECT_EQ(fs::file_size(folder_ / "many"), 3000);
  });
}

TEST_F(Aio, ErrorsNameTheFileAndAreThrownOnce) {
  const std::string output = alone([&](const World&) {
    const at::Tensor buffer = pinned_empty({5, 4096}, at::kByte);
    write_bytes(folder_ / "short", std::string(5000, 'x'));
    for (const AioOptions& options : backends()) {
      AioHandle handle = aio_handle(options);
      EXPECT_THAT(
          [&] { handle.read(buffer, folder_ / "short"); },
          ::testing::ThrowsMessage<DamagedFile>(HasSubstr("short' is damaged: it is truncated")));
      EXPECT_THAT([&] { handle.read(buffer, folder_ / "none"); }, throws("none': No such file"));
      EXPECT_THAT([&] { handle.read(buffer, folder_); }, throws("is not a regular file"));
      EXPECT_THAT([&] { handle.write(buffer.t(), folder_ / "a"); }, throws("contiguous"));
      EXPECT_THAT([&] { handle.write(buffer, folder_ / "a", -1); }, throws("offset -1"));
      internal::set_io_fault([](IoCall call, const fs::path&, std::size_t&) {
        return call == IoCall::kWrite ? EIO : 0;
      });
      handle.write_async(buffer, folder_ / "a");
      EXPECT_THAT([&] { handle.wait(); }, throws("/a': Input/output error"));
      handle.wait();
      handle.write_async(buffer, folder_ / "forgotten");
      handle.write_async(buffer, folder_ / "lost");
    }
    EXPECT_THAT([] { aio_handle(AioOptions().block_size(1000)); }, throws("block_size must be"));
    EXPECT_THAT([] { aio_handle(AioOptions().queue_depth(0)); }, throws("queue_depth must be"));
  });
  EXPECT_THAT(output, HasSubstr("forgotten': Input/output error"));
  EXPECT_THAT(output, HasSubstr("lost': Input/output error"));
}

}  // namespace
}  // namespace lockstep::testing
