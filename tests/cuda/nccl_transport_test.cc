// The NCCL transport and its watchdog, on the CPU. Ranks are threads.
#include "lockstep/collectives/cuda/nccl_transport.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <barrier>
#include <cmath>
#include <functional>
#include <thread>
#include <vector>

#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

using std::chrono::milliseconds;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr milliseconds kLong{60'000};
constexpr milliseconds kShort{2000};

bool eventually(const std::function<bool()>& condition) {
  for (const Deadline deadline = Clock::now() + kLong; Clock::now() < deadline;) {
    if (condition()) return true;
    std::this_thread::sleep_for(milliseconds(2));
  }
  return false;
}

// Does nothing, unless `on_call` does.
class ScriptedCommunicator : public Communicator {
 public:
  void connect() override { on_call("connect"); }
  void all_gather(const at::Tensor&, const at::Tensor&) override { on_call("collective"); }
  void reduce_scatter(const at::Tensor&, const at::Tensor&, ReduceOp) override {
    on_call("collective");
  }
  void all_reduce(const at::Tensor&, ReduceOp) override { on_call("collective"); }
  void broadcast(const at::Tensor&, int) override { on_call("collective"); }
  void all_to_all(std::vector<at::Tensor>, std::vector<at::Tensor>) override {
    on_call("collective");
  }
  Marker mark() override {
    return [this] { return !stream_is_stuck; };
  }
  void check() override {
    ++checks;
    on_call("check");
  }
  void abort() override { ++aborts; }
  void shut_down() override {
    on_call("shut_down");
    ++shutdowns;
  }

  void throw_in(const std::string& call) {
    on_call = [call](const std::string& name) { TORCH_CHECK(name != call, "the cable is loose"); };
  }
  void hang_in(const std::string& call) {
    on_call = [this, call](const std::string& name) {
      if (name == call) eventually([this] { return aborts > 0; });
    };
  }

  std::function<void(const std::string&)> on_call = [](const std::string&) {};
  std::atomic<bool> stream_is_stuck = false;
  std::atomic<int> checks = 0;
  std::atomic<int> aborts = 0;
  std::atomic<int> shutdowns = 0;
};

struct Meeting {
  explicit Meeting(int ranks) : barrier(ranks), offers(ranks) {}

  std::barrier<> barrier;
  std::vector<at::Tensor> offers;
};

// Does between threads what NCCL can, with NCCL's limits.
class ThreadCommunicator final : public ScriptedCommunicator {
 public:
  ThreadCommunicator(Meeting& meeting, int rank) : meeting_(meeting), rank_(rank) {}

  void all_gather(const at::Tensor& whole, const at::Tensor& mine) override {
    EXPECT_EQ(whole.scalar_type(), at::kByte);
    expect_in_place(whole, mine);
    whole.copy_(exchange(mine).flatten());
  }
  void reduce_scatter(const at::Tensor& mine, const at::Tensor& whole, ReduceOp op) override {
    expect_in_place(whole, mine);
    mine.copy_(reduce(whole, op).narrow(0, rank_ * mine.numel(), mine.numel()));
  }
  void all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    tensor.copy_(reduce(tensor, op));
  }
  void broadcast(const at::Tensor& tensor, int root) override {
    EXPECT_EQ(tensor.scalar_type(), at::kByte);
    tensor.copy_(exchange(tensor)[root]);
  }

 private:
  void expect_in_place(const at::Tensor& whole, const at::Tensor& mine) const {
    EXPECT_EQ(mine.data_ptr(), static_cast<char*>(whole.data_ptr()) + rank_ * mine.nbytes());
  }

  // One row per rank.
  at::Tensor exchange(const at::Tensor& mine) {
    EXPECT_GT(mine.numel(), 0);
    meeting_.offers[rank_] = mine;
    meeting_.barrier.arrive_and_wait();
    at::Tensor rows = at::empty({std::ssize(meeting_.offers), mine.numel()}, mine.options());
    for (int rank = 0; rank < rows.size(0); ++rank) rows[rank].copy_(meeting_.offers[rank]);
    meeting_.barrier.arrive_and_wait();
    return rows;
  }

  at::Tensor reduce(const at::Tensor& mine, ReduceOp op) {
    EXPECT_THAT(mine.scalar_type(),
                testing::AnyOf(at::kByte, at::kChar, at::kInt, at::kLong, at::kHalf, at::kBFloat16,
                               at::kFloat, at::kDouble));
    const at::Tensor rows = exchange(mine);
    if (op == ReduceOp::kSum) return rows.sum(0);
    if (op == ReduceOp::kProduct) return rows.prod(0);
    if (op == ReduceOp::kMin) return rows.nan_to_num(INFINITY).amin(0);
    EXPECT_EQ(op, ReduceOp::kMax);
    return rows.nan_to_num(-INFINITY).amax(0);
  }

  Meeting& meeting_;
  int rank_;
};

void on_threads(int ranks, const std::function<void(Transport&)>& body) {
  Meeting meeting(ranks);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      Monitor monitor(rank, {}, kLong);
      body(*make_nccl_transport(std::make_shared<ThreadCommunicator>(meeting, rank), rank, ranks,
                                kLong, monitor));
    });
  }
}

// `rows` has one per rank.
void expect_reduces(const at::Tensor& rows, ReduceOp op) {
  const at::Tensor expected = rows[0].clone();
  for (int rank = 1; rank < rows.size(0); ++rank) combine(expected, rows[rank], op);
  on_threads(rows.size(0), [&](Transport& transport) {
    SCOPED_TRACE(testing::Message() << rows.scalar_type() << ", op " << static_cast<int>(op));
    const int rank = transport.rank();
    const at::Tensor values = rows[rank].clone();
    transport.all_reduce(Stream::kReduce, values, op);
    EXPECT_TRUE(values.allclose(expected, 0, 0, /*equal_nan=*/true));
    transport.reduce_scatter(Stream::kReduce, values.copy_(rows[rank]), op);
    EXPECT_TRUE(transport.part(values, rank).allclose(transport.part(expected, rank), 0, 0, true));
  });
}

TEST(NcclTransport, ReducesEveryDtypeAsTheCpuDoes) {
  for (const int ranks : {2, 5}) {
    const at::Tensor values = at::randint(-2, 3, {ranks, 20 * ranks}, at::kLong);
    for (const auto dtype :
         {at::kBool, at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kHalf,
          at::kBFloat16, at::kFloat, at::kDouble, at::kComplexFloat}) {
      std::vector ops = {ReduceOp::kSum, ReduceOp::kProduct};
      if (!at::isComplexType(dtype)) ops.insert(ops.end(), {ReduceOp::kMin, ReduceOp::kMax});
      if (at::isIntegralType(dtype, /*includeBool=*/true)) {
        ops.insert(ops.end(), {ReduceOp::kBitAnd, ReduceOp::kBitOr, ReduceOp::kBitXor});
      }
      const at::Tensor rows = values.to(dtype);
      if (at::isComplexType(dtype)) rows.mul_(c10::complex<double>(1, 2));
      for (const ReduceOp op : ops) expect_reduces(rows, op);
    }
  }
}

TEST(NcclTransport, AMinimumOrMaximumKeepsNans) {
  const at::Tensor rows = at::ones({3, 3});
  rows[1][2].fill_(NAN);
  expect_reduces(rows, ReduceOp::kMin);
  expect_reduces(rows, ReduceOp::kMax);
}

TEST(NcclTransport, ReducesNothingAndMoreThanItsScratchHolds) {
  expect_reduces(at::ones({2, 0}), ReduceOp::kSum);
  expect_reduces(at::randint(1 << 30, {2, 1'100'000}, at::kLong), ReduceOp::kBitXor);
}

TEST(NcclTransport, MovesDtypesThatNcclLacks) {
  const at::Tensor expected = at::randint(1000, {12}, at::kShort);
  on_threads(3, [&](Transport& transport) {
    const int rank = transport.rank();
    const at::Tensor whole = expected.neg();
    transport.part(whole, rank).neg_();
    transport.all_gather(Stream::kGather, whole);
    EXPECT_TRUE(at::equal(whole, expected));
    const at::Tensor strided = whole.add_(rank).as_strided({1}, {4});
    transport.broadcast(Stream::kReduce, strided, 2);
    EXPECT_TRUE(at::equal(strided[0], expected[0].add(2)));
  });
}

class NcclFailures : public testing::Test {
 protected:
  std::unique_ptr<Transport> connect(milliseconds timeout = kLong) {
    return make_nccl_transport(nccl_, 1, 2, timeout, monitor_);
  }
  static void gather(Transport& transport) { transport.all_gather(Stream::kGather, at::ones({4})); }
  static auto fails_with(const std::string& text) {
    return ThrowsMessage<WorldError>(HasSubstr(text));
  }
  void expect_aborted_for(const std::string& reason) {
    EXPECT_TRUE(eventually([&] { return nccl_->aborts == 1; }));
    EXPECT_THAT([&] { monitor_.check(); }, fails_with(reason));
  }

  Monitor monitor_{1, {}, kLong};
  std::shared_ptr<ScriptedCommunicator> nccl_ = std::make_shared<ScriptedCommunicator>();
};

TEST_F(NcclFailures, WithoutOneNothingTimesOutAndNcclIsShutDown) {
  auto transport = connect(kShort);
  gather(*transport);
  ASSERT_TRUE(eventually([&] { return nccl_->checks > 45; }));
  transport.reset();
  EXPECT_FALSE(monitor_.failed());
  EXPECT_EQ(nccl_->shutdowns, 1);
  EXPECT_EQ(nccl_->aborts, 0);
}

TEST_F(NcclFailures, SetUpFails) {
  nccl_->throw_in("connect");
  EXPECT_THAT([&] { connect(); }, fails_with("NCCL's set-up failed on rank 1: the cable is loose"));
  EXPECT_EQ(nccl_->aborts, 1);
}

TEST_F(NcclFailures, SetUpHangs) {
  nccl_->hang_in("connect");
  EXPECT_THAT([&] { connect(kShort); }, fails_with("set-up timed out on rank 1 after 2s"));
}

TEST_F(NcclFailures, APeerDiesDuringSetUp) {
  nccl_->on_call = [this, &aborts = nccl_->aborts](const std::string&) {
    monitor_.fail("rank 0 is gone");
    eventually([&] { return aborts > 0; });
  };
  EXPECT_THAT([&] { connect(); }, fails_with("rank 0 is gone"));
}

TEST_F(NcclFailures, ACallFails) {
  nccl_->throw_in("collective");
  const auto transport = connect();
  EXPECT_THAT([&] { gather(*transport); }, fails_with("all-gather of 16 bytes failed on rank 1"));
  expect_aborted_for("the cable is loose");
}

TEST_F(NcclFailures, ACallBlocksTheHost) {
  nccl_->hang_in("collective");
  const auto transport = connect(kShort);
  EXPECT_THAT([&] { gather(*transport); }, fails_with("all-gather of 16 bytes timed out"));
}

TEST_F(NcclFailures, AnErrorComesLater) {
  nccl_->throw_in("check");
  const auto transport = connect();
  expect_aborted_for("failed on rank 1: the cable is loose");
  EXPECT_THAT([&] { gather(*transport); }, fails_with("the cable is loose"));
}

TEST_F(NcclFailures, ACollectiveNeverEnds) {
  nccl_->stream_is_stuck = true;
  auto transport = connect(kShort);
  transport->all_reduce(Stream::kReduce, at::ones({1}), ReduceOp::kSum);
  gather(*transport);
  expect_aborted_for("NCCL's all-reduce of 4 bytes timed out on rank 1 after 2s");
  transport.reset();
  EXPECT_EQ(nccl_->shutdowns, 0);
  EXPECT_EQ(nccl_->aborts, 1);
}

TEST_F(NcclFailures, TheWorldFailsForAnotherReason) {
  const auto transport = connect();
  monitor_.on_failure([&] { transport->abort(); });
  monitor_.fail("rank 0 is gone");
  expect_aborted_for("rank 0 is gone");
}

TEST_F(NcclFailures, NoCallFollowsAnAbort) {
  const auto transport = connect();
  transport->abort();
  EXPECT_THAT([&] { gather(*transport); }, ThrowsMessage<Error>(HasSubstr("aborted")));
}

TEST_F(NcclFailures, AnExceptionDoesNotWaitForThePeers) {
  const auto leave = [&] {
    const auto transport = connect();
    throw Error("no memory");
  };
  EXPECT_THROW(leave(), Error);
  EXPECT_EQ(nccl_->shutdowns, 0);
  EXPECT_EQ(nccl_->aborts, 1);
}

TEST_F(NcclFailures, ShutdownHangs) {
  nccl_->hang_in("shut_down");
  connect(kShort).reset();
  expect_aborted_for("shutdown timed out");
}

}  // namespace
}  // namespace lockstep::internal
