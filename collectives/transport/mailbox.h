#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::internal {

// Passes messages between ranks through memory that all of them map. Each rank has a few slots. It
// fills one, posts it to any number of readers, and gets it back when the last has taken it.
// Messages between a pair arrive in order. One thread at a time, except for abort().
class Mailbox {
 public:
  // Large enough to hide a wake-up, and small enough to be read while it is still in cache.
  static constexpr std::int64_t kSlotBytes = 512 << 10;
  static constexpr std::uint32_t kSlots = 8;

  // Of the memory, which starts out zeroed and aligned to a page. A multiple of a page.
  static std::size_t bytes_for(int ranks);

  Mailbox(std::byte* memory, int rank, int ranks, std::chrono::milliseconds timeout);

  // Null while every slot has readers.
  std::byte* free_slot() const;
  // Sends free_slot().
  void post(std::span<const int> readers);
  // The oldest message from `sender`, or null.
  const std::byte* peek(int sender) const;
  // Gives that message back.
  void take(int sender);

  // Read the ticket before looking for work. If there was none, wait() sleeps until another rank
  // has posted or taken something since. ticket() throws once aborted, and wait() at the time-out.
  std::uint32_t ticket() const;
  void wait(std::uint32_t ticket) const;
  void abort();

 private:
  struct Desk;
  struct Queue;

  Desk& desk(int rank) const;
  Queue& queue(int sender, int reader) const;
  std::byte* slot(int rank, std::uint32_t index) const;
  void ring(int rank) const;

  std::byte* memory_;
  int rank_;
  int ranks_;
  std::chrono::milliseconds timeout_;
  std::uint32_t posted_ = 0;
  std::vector<std::uint32_t> taken_;  // By sender.
  std::atomic<bool> aborted_ = false;
};

}  // namespace lockstep::internal
