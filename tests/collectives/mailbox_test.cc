// Threads stand in for ranks, so that ThreadSanitizer can follow them.

#include "lockstep/collectives/transport/mailbox.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

namespace lockstep::internal {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kRanks = 3;

struct MailboxTest : ::testing::Test {
  MailboxTest() { std::memset(memory.get(), 0, Mailbox::bytes_for(kRanks)); }

  Mailbox open(int rank, std::chrono::milliseconds timeout = std::chrono::seconds(60)) const {
    return {static_cast<std::byte*>(memory.get()), rank, kRanks, timeout};
  }

  std::unique_ptr<void, void (*)(void*)> memory{
      std::aligned_alloc(4096, Mailbox::bytes_for(kRanks)), std::free};
};

template <typename Look>
auto* await(Mailbox& mailbox, Look look) {
  while (true) {
    const std::uint32_t ticket = mailbox.ticket();
    if (auto* found = look()) return found;
    mailbox.wait(ticket);
  }
}

TEST_F(MailboxTest, EachReaderGetsItsOwnMessagesInOrder) {
  constexpr int kMessages = 20'000;
  const std::array<std::vector<int>, 3> readers{{{1}, {2}, {1, 2}}};
  const auto receive = [&](int rank) {
    Mailbox mailbox = open(rank);
    for (int expected = 0; expected < kMessages; ++expected) {
      if (expected % 3 == 2 - rank) continue;
      int value = 0;
      std::memcpy(&value, await(mailbox, [&] { return mailbox.peek(0); }), sizeof(value));
      mailbox.take(0);
      ASSERT_EQ(value, expected);
    }
  };
  const std::jthread first(receive, 1);
  const std::jthread second(receive, 2);
  Mailbox mailbox = open(0);
  for (int value = 0; value < kMessages; ++value) {
    std::memcpy(await(mailbox, [&] { return mailbox.free_slot(); }), &value, sizeof(value));
    mailbox.post(readers[value % 3]);
  }
}

TEST_F(MailboxTest, ASlotComesBackOnlyFromItsLastReader) {
  Mailbox sender = open(0);
  for (std::uint32_t i = 0; i < Mailbox::kSlots; ++i) sender.post(std::array{1, 2});
  open(1).take(0);
  EXPECT_EQ(sender.free_slot(), nullptr);
  open(2).take(0);
  EXPECT_NE(sender.free_slot(), nullptr);
}

TEST_F(MailboxTest, AWaitEndsAtAnAbortOrAtTheTimeOut) {
  Mailbox impatient = open(0, std::chrono::milliseconds(10));
  EXPECT_THAT([&] { await(impatient, [&] { return impatient.peek(1); }); },
              ThrowsMessage<std::runtime_error>(HasSubstr("timed out")));
  Mailbox patient = open(1);
  const std::jthread aborter([&] { patient.abort(); });
  EXPECT_THAT([&] { await(patient, [&] { return patient.peek(0); }); },
              ThrowsMessage<std::runtime_error>(HasSubstr("aborted")));
}

}  // namespace
}  // namespace lockstep::internal
