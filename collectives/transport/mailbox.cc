#include "lockstep/collectives/transport/mailbox.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <ctime>
#include <stdexcept>

namespace lockstep::internal {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kPage = 4096;

using Word = std::atomic<std::uint32_t>;
static_assert(Word::is_always_lock_free && sizeof(Word) == 4, "a futex is a plain 32-bit word");
static_assert(std::has_single_bit(Mailbox::kSlots), "the counters wrap around");

}  // namespace

struct alignas(kCacheLine) Mailbox::Desk {
  Word bell;
  Word asleep;
  std::array<Word, kSlots> readers;  // That each slot still has.
};

struct alignas(kCacheLine) Mailbox::Queue {
  Word posted;
  std::array<std::uint8_t, kSlots> slots;
};

// The memory holds every rank's slots, then their desks, then a queue for each pair.
std::size_t Mailbox::bytes_for(int ranks) {
  const std::size_t each = (kSlots * kSlotBytes) + sizeof(Desk) + (ranks * sizeof(Queue));
  return ((each * ranks) + kPage - 1) / kPage * kPage;
}

Mailbox::Mailbox(std::byte* memory, int rank, int ranks, std::chrono::milliseconds timeout)
    : memory_(memory), rank_(rank), ranks_(ranks), timeout_(timeout), taken_(ranks) {}

std::byte* Mailbox::slot(int rank, std::uint32_t index) const {
  return memory_ + (((std::int64_t{rank} * kSlots) + index) * kSlotBytes);
}

Mailbox::Desk& Mailbox::desk(int rank) const {
  return reinterpret_cast<Desk*>(slot(ranks_, 0))[rank];
}

Mailbox::Queue& Mailbox::queue(int sender, int reader) const {
  return reinterpret_cast<Queue*>(&desk(ranks_))[(sender * ranks_) + reader];
}

std::byte* Mailbox::free_slot() const {
  const std::uint32_t index = posted_ % kSlots;
  return desk(rank_).readers[index] == 0 ? slot(rank_, index) : nullptr;
}

void Mailbox::post(std::span<const int> readers) {
  const std::uint32_t index = posted_++ % kSlots;
  desk(rank_).readers[index] = readers.size();
  for (const int reader : readers) {
    Queue& out = queue(rank_, reader);
    out.slots[out.posted % kSlots] = index;
    ++out.posted;
    ring(reader);
  }
}

const std::byte* Mailbox::peek(int sender) const {
  const Queue& in = queue(sender, rank_);
  return in.posted == taken_[sender] ? nullptr : slot(sender, in.slots[taken_[sender] % kSlots]);
}

void Mailbox::take(int sender) {
  const std::uint32_t index = queue(sender, rank_).slots[taken_[sender]++ % kSlots];
  if (--desk(sender).readers[index] == 0) ring(sender);
}

std::uint32_t Mailbox::ticket() const {
  const std::uint32_t ticket = desk(rank_).bell;
  if (aborted_) throw std::runtime_error("a transfer was aborted");
  return ticket;
}

// It never spins: the core is usually wanted by compute, or by the very rank that it waits for.
void Mailbox::wait(std::uint32_t ticket) const {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(timeout_);
  const timespec patience{seconds.count(), std::chrono::nanoseconds(timeout_ - seconds).count()};
  Desk& mine = desk(rank_);
  mine.asleep = 1;
  const bool timed_out =
      syscall(SYS_futex, &mine.bell, FUTEX_WAIT, ticket, &patience) != 0 && errno == ETIMEDOUT;
  mine.asleep = 0;
  if (timed_out) throw std::runtime_error("a transfer through shared memory timed out");
}

void Mailbox::abort() {
  aborted_ = true;
  ring(rank_);
}

void Mailbox::ring(int rank) const {
  Desk& theirs = desk(rank);
  ++theirs.bell;
  if (theirs.asleep != 0) syscall(SYS_futex, &theirs.bell, FUTEX_WAKE, 1);
}

}  // namespace lockstep::internal
