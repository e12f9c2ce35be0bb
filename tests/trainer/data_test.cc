#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/examples/transformer/data/dealer.h"
#include "lockstep/examples/transformer/data/list_files.h"
#include "lockstep/examples/transformer/data/loader.h"
#include "lockstep/examples/transformer/data/random.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<SampleId> hand(const Dealer& dealer, std::int64_t epoch = 0) {
  std::vector<SampleId> samples(dealer.hand_size());
  for (std::int64_t i = 0; i < dealer.hand_size(); ++i) samples[i] = dealer.sample(epoch, i);
  return samples;
}

TEST(Shuffle, IsAPermutationAtEverySize) {
  for (const std::int64_t size : {1, 2, 3, 15, 16, 255, 256, 257, 1023, 1024, 5000}) {
    std::vector<std::int64_t> identity(size);
    std::iota(identity.begin(), identity.end(), 0);
    std::vector<std::int64_t> shuffled = identity;
    for (std::int64_t& index : shuffled) index = shuffled_index(/*key=*/7, index, size);
    std::ranges::sort(shuffled);
    EXPECT_EQ(shuffled, identity) << size;
  }
}

TEST(Shuffle, GivesEachOrderOfAFewSamplesEquallyOften) {
  std::map<std::pair<std::int64_t, std::int64_t>, int> counts;
  for (int key = 0; key < 6000; ++key) {
    ++counts[{shuffled_index(key, 0, 3), shuffled_index(key, 1, 3)}];
  }
  EXPECT_EQ(counts.size(), 6);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 1000, 120);
}

TEST(Dealer, OrderOfSamplesDoesNotDependOnTheNumberOfRanks) {
  const std::vector<std::int64_t> files = {5, 0, 17, 1};
  const DealOptions options = {.shuffle = true, .seed = 3};
  const std::vector<SampleId> order = hand(Dealer(files, options, 0, 1));
  for (const int ranks : {2, 3, 7, 30}) {
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<SampleId> turns;
      for (int i = rank; i < std::ssize(order); i += ranks) turns.push_back(order[i]);
      EXPECT_EQ(hand(Dealer(files, options, rank, ranks)), turns) << rank << " of " << ranks;
    }
  }
}

TEST(Dealer, KeepsFileOrderWithoutShuffle) {
  EXPECT_THAT(hand(Dealer({2, 0, 1}, {}, 0, 1), /*epoch=*/5),
              ElementsAre(SampleId{0, 0}, SampleId{0, 1}, SampleId{2, 0}));
}

TEST(Dealer, ShufflesAnewForEachEpochAndSeed) {
  const Dealer dealer({50}, {.shuffle = true, .seed = 1}, 0, 1);
  EXPECT_NE(hand(dealer, 0), hand(dealer, 1));
  EXPECT_NE(hand(dealer), hand(Dealer({50}, {.shuffle = true, .seed = 2}, 0, 1)));
}

TEST(Dealer, DealsFilesInTurnEmptyOnesIncluded) {
  const Dealer dealer({1, 0, 2, 1, 1}, {.deal = Deal::kFiles}, 1, 2);
  EXPECT_THAT(hand(dealer), ElementsAre(SampleId{3, 0}));
  EXPECT_THAT(dealer.hand_sizes(), ElementsAre(4, 1));
}

TEST(Dealer, AnEpochThatChangesItsNumberOfRanksCoversEachSampleOnce) {
  const std::vector<std::int64_t> files = {5, 0, 17, 1, 9, 30, 2};
  for (const Deal deal : {Deal::kSamples, Deal::kFiles}) {
    std::vector<SampleId> seen;
    Taken taken;
    for (const auto& [ranks, each] : {std::pair(4, 2), {2, 5}, {7, 1}, {3, 99}}) {
      const DealOptions options = {.deal = deal, .shuffle = true};
      for (int rank = 0; rank < ranks; ++rank) {
        const std::vector<SampleId> mine = hand(Dealer(files, options, rank, ranks, taken));
        seen.insert(seen.end(), mine.begin(), mine.begin() + std::min<int>(each, mine.size()));
      }
      taken = Dealer(files, options, 0, ranks, taken).taken_after(each);
    }
    std::ranges::sort(seen);
    EXPECT_EQ(seen, hand(Dealer(files, {}, 0, 1)));
  }
}

class Files : public testing::Test {
 protected:
  std::string write(const std::string& name, const std::string& bytes) const {
    const fs::path path = folder_ / name;
    fs::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << bytes;
    return path;
  }

  LoaderOptions options(std::int64_t seq_len, std::int64_t batch_size = 1) const {
    return {.paths = {folder_},
            .format = {.seq_len = seq_len, .vocab_size = 256},
            .dealing = {},
            .batch_size = batch_size};
  }

  void TearDown() override { fs::remove_all(folder_); }

  const fs::path folder_ = fs::path(testing::TempDir()) / "données d'essai";
};

// The (input, target) pairs of an epoch on all ranks, sorted.
std::vector<std::pair<int, int>> predictions(const LoaderOptions& options, int ranks) {
  std::vector<std::pair<int, int>> pairs;
  for (int rank = 0; rank < ranks; ++rank) {
    Loader loader(options, rank, ranks);
    loader.seek({.epoch = 1});
    for (std::int64_t index = 0; index < loader.batch_count(); ++index) {
      const Batch batch = loader.batch(index);
      for (std::size_t i = 0; i < batch.targets.size(); ++i) {
        if (batch.targets[i] != kNoTarget) pairs.emplace_back(batch.inputs[i], batch.targets[i]);
      }
    }
  }
  std::ranges::sort(pairs);
  return pairs;
}

TEST_F(Files, EveryTokenButAFilesFirstIsATargetOnce) {
  // No byte occurs twice, so each target can be told apart.
  std::vector<std::pair<int, int>> expected;
  int token = 0;
  for (const int length : {0, 1, 2, 8, 9, 10, 16, 17, 193}) {
    std::string bytes(length, '\0');
    for (int i = 0; i < length; ++i, ++token) {
      bytes[i] = static_cast<char>(token);
      if (i > 0) expected.emplace_back(token - 1, token);
    }
    write(std::to_string(length), bytes);
  }
  for (const Deal deal : {Deal::kSamples, Deal::kFiles}) {
    for (const int ranks : {1, 2, 3, 12}) {
      for (const int seq_len : {1, 8, 200}) {
        LoaderOptions dealt = options(seq_len, /*batch_size=*/3);
        dealt.dealing = {.deal = deal, .shuffle = true};
        EXPECT_EQ(predictions(dealt, ranks), expected) << ranks << " ranks, length " << seq_len;
      }
    }
  }
}

TEST_F(Files, PadsAndMasksATail) {
  write("a", "abcde");
  const Batch batch = Loader(options(3, /*batch_size=*/4), 0, 1).batch(0);
  EXPECT_EQ(batch.rows, 2);
  EXPECT_EQ(batch.target_count, 4);
  EXPECT_THAT(batch.inputs, ElementsAre('a', 'b', 'c', 'd', 0, 0));
  EXPECT_THAT(batch.targets, ElementsAre('b', 'c', 'd', 'e', kNoTarget, kNoTarget));
}

TEST_F(Files, ListsFoldersSortedAndWithoutHiddenFiles) {
  const std::string last = write("b", "");
  const std::string nested = write("a/z", "");
  const std::string hidden = write(".git/config", "");
  EXPECT_THAT(list_files({hidden, folder_}), ElementsAre(hidden, nested, last));
}

TEST_F(Files, ReadsMoreFilesThanItKeepsOpen) {
  for (int i = 0; i < 300; ++i) write(std::to_string(i), "ab");
  EXPECT_EQ(predictions(options(4), 1), (std::vector<std::pair<int, int>>(300, {'a', 'b'})));
}

TEST_F(Files, ShufflesAFileLargerThanMemory) {
  fs::resize_file(write("sparse", ""), (std::uintmax_t{1} << 39) + 1);
  LoaderOptions shuffled = options(4);
  shuffled.dealing.shuffle = true;
  Loader loader(shuffled, 0, 1);
  ASSERT_EQ(loader.batch_count(), std::int64_t{1} << 37);
  EXPECT_THAT(loader.batch(loader.batch_count() - 1).targets, ElementsAre(0, 0, 0, 0));
}

TEST_F(Files, NamesAFileThatShrank) {
  const std::string path = write("a", "abcdefgh");
  Loader loader(options(4), 0, 1);
  fs::resize_file(path, 2);
  EXPECT_THAT([&] { loader.batch(1); }, ThrowsMessage<std::runtime_error>(HasSubstr(path)));
}

TEST_F(Files, NamesATokenBeyondTheVocabulary) {
  write("a", "abé");
  LoaderOptions ascii = options(4);
  ascii.format.vocab_size = 128;
  EXPECT_THAT([&] { Loader(ascii, 0, 1).batch(0); },
              ThrowsMessage<std::runtime_error>(HasSubstr("token 195 at byte 2")));
}

TEST(Mock, IsEndlessOnEveryRankAndDoesNotDependOnTheirNumber) {
  const LoaderOptions options = {.paths = {"mock"},
                                 .format = {.seq_len = 64, .vocab_size = 3},
                                 .dealing = {.deal = Deal::kFiles, .shuffle = true}};
  Loader second_of_two(options, 1, 2);
  EXPECT_GT(second_of_two.batch_count(), std::int64_t{1} << 50);
  const Batch batch = second_of_two.batch(0);
  EXPECT_THAT(batch.targets, testing::Each(testing::AnyOf(0, 1, 2)));
  EXPECT_EQ(batch.targets, Loader(options, 0, 1).batch(1).targets);
  EXPECT_NE(batch.targets, Loader(options, 0, 1).batch(0).targets);
}

// In quadratic time, this would overrun the deadline.
TEST(ListFiles, EachIndexFindsItsTokensAtOnce) {
  const fs::path folder = testing::TempDir();
  std::vector<std::string> paths;
  for (const char* name : {"pair.bin", "pair.idx"}) {
    std::ofstream(folder / name) << "ab";
    paths.insert(paths.end(), 100'000, folder / name);
  }
  EXPECT_EQ(list_files(paths).size(), 100'000);
}

}  // namespace
}  // namespace transformer
