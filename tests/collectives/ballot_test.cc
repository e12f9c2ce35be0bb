#include "lockstep/collectives/control/ballot.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

Ballot at_meeting(int rank, std::uint32_t kind, const std::string& arguments = "") {
  const Meeting meeting{.kind = kind,
                        .arguments = arguments,
                        .description = "call" + std::to_string(kind) + arguments};
  return {.parties = {{.meeting = meeting, .site = "a.cc:1", .ranks = RankSet::of(rank)}}};
}

Ballot waiting(int rank, Stance stance) {
  return {.parties = {{.stance = stance, .ranks = RankSet::of(rank)}}};
}

Ballot merge_all(const std::vector<Ballot>& ballots) {
  Ballot all = ballots.front();
  for (std::size_t i = 1; i < ballots.size(); ++i) {
    all = decode_ballot(encode_ballot(merge(all, ballots[i])));
  }
  return all;
}

TEST(Ballot, RequestsAreOrderedByTheirFieldsAndComeBeforeMeetings) {
  const std::vector<Request> ascending{
      {.owner = 1, .position = 5},
      {.owner = 1, .position = 5, .action = 1},
      {.owner = 1, .position = 6},
      {.owner = 2},
      {.phase = 1},
      {.pass = 1},
  };
  std::mt19937 random(1);
  for (std::size_t least = 0; least < ascending.size(); ++least) {
    std::vector<Ballot> ballots{at_meeting(0, 1), waiting(1, Stance::kJoined)};
    for (std::size_t i = least; i < ascending.size(); ++i) ballots.push_back({ascending[i]});
    std::ranges::shuffle(ballots, random);
    EXPECT_EQ(merge_all(ballots).request, ascending[least]);
  }
}

TEST(Ballot, ActiveRanksMeetWhileJoinedOnesWait) {
  const Verdict verdict =
      decide(merge_all({at_meeting(0, 3), waiting(1, Stance::kJoined), at_meeting(70, 3)}), true);
  EXPECT_EQ(verdict.error, "");
  ASSERT_EQ(verdict.ready.size(), 1);
  EXPECT_EQ(verdict.ready[0].meeting.kind, 3);
  EXPECT_FALSE(verdict.ready[0].attendance.is_tally_complete);
  EXPECT_THAT(verdict.active.list(), ElementsAre(0, 70));
  EXPECT_THAT(verdict.joined.list(), ElementsAre(1));
}

TEST(Ballot, TheSameCallFromTwoPlacesIsOneMeeting) {
  Ballot elsewhere = at_meeting(1, 3);
  elsewhere.parties[0].site = "b.cc:2";
  EXPECT_EQ(decide(merge_all({at_meeting(0, 3), elsewhere}), false).error, "");
}

TEST(Ballot, MismatchesNameEachRanksCall) {
  EXPECT_THAT(
      decide(merge_all({at_meeting(2, 1), at_meeting(1, 2), at_meeting(0, 1)}), false).error,
      HasSubstr("rank 0 and rank 2: call1 at a.cc:1\n  rank 1: call2 at a.cc:1\nAll ranks"));
  EXPECT_THAT(decide(merge_all({at_meeting(0, 1, "x"), at_meeting(1, 1, "y")}), true).error,
              HasSubstr("different arguments"));
  EXPECT_THAT(decide(merge_all({at_meeting(0, 1), waiting(1, Stance::kExited)}), false).error,
              HasSubstr("lockstep::Join"));
}

TEST(Ballot, AnAgendaNeedsEveryRank) {
  EXPECT_EQ(merge_all({{Request{.pass = 2}, 7}, {std::nullopt, 7}, {Request(), 7}}).agenda, 7);
  EXPECT_EQ(merge_all({{Request{.pass = 2}, 7}, {std::nullopt, 0}, {Request(), 7}}).agenda, 0);
  EXPECT_EQ(merge_all({{Request{.pass = 2}, 7}, {Request(), 9}}).agenda, 0);
}

TEST(Tally, AddsAsPlainListsDoAndStaysSmall) {
  std::mt19937 random(1);
  for (int run = 0; run < 200; ++run) {
    Tally total;
    std::vector<double> expected(20);
    for (int rank = 0; rank < 3; ++rank) {
      std::vector<double> values(random() % 20);
      for (std::size_t i = 0; i < values.size(); ++i) expected[i] += values[i] = random() % 2;
      total.add(Tally(values));
    }
    EXPECT_EQ(total.values(20), expected);
  }
  EXPECT_LT(Tally(std::vector<double>(100'000, 3)).encoded().size(), 32);
}

TEST(Ballot, OnlyWhatEveryRankHasReleasedIsReleased) {
  Ballot a = at_meeting(0, 1);
  Ballot b = at_meeting(1, 1);
  a.released = {2, 3, 5};
  b.released = {3, 4, 5};
  EXPECT_THAT(merge_all({a, b}).released, ElementsAre(3, 5));
}

TEST(Ballot, AThousandRanksAtAMeetingTakeAFewHundredBytes) {
  std::vector<Ballot> ballots;
  for (int rank = 0; rank < 1024; ++rank) ballots.push_back(at_meeting(rank, rank == 700 ? 2 : 1));
  const Ballot all = merge_all(ballots);
  EXPECT_LT(encode_ballot(all).size(), 400);
  EXPECT_THAT(decide(all, true).error, HasSubstr("ranks 0-699, 701-1023: call1"));
}

TEST(Ballot, ATruncatedMessageIsRefused) {
  const std::string bytes = encode_ballot(at_meeting(0, 1));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(decode_ballot(bytes.substr(0, size)), Error);
  }
}

}  // namespace
}  // namespace lockstep::internal
