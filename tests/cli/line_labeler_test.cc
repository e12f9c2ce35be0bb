#include "lockstep/tools/cli/run/line_labeler.h"

#include <gtest/gtest.h>

namespace lockstep::internal::cli {
namespace {

class LineLabelerTest : public testing::Test {
 protected:
  LineLabeler labeler_;
  size_t a_ = labeler_.add_source("A ");
  size_t b_ = labeler_.add_source("B ");
};

TEST_F(LineLabelerTest, LabelsEveryLine) {
  EXPECT_EQ(labeler_.feed(a_, "one\n\ntwo\r\n"), "A one\nA \nA two\r\n");
  EXPECT_EQ(labeler_.finish(a_), "");
}

TEST_F(LineLabelerTest, HoldsAPartialLineUntilItIsWhole) {
  EXPECT_EQ(labeler_.feed(a_, "loss "), "");
  EXPECT_EQ(labeler_.feed(b_, "hello\nbye"), "B hello\n");
  EXPECT_EQ(labeler_.feed(a_, "2.5\n"), "A loss 2.5\n");
  EXPECT_EQ(labeler_.finish(b_), "B bye\n");
}

TEST_F(LineLabelerTest, ShowsProgressAtOnceWhereverItsCarriageReturnIs) {
  EXPECT_EQ(labeler_.feed(a_, "\r10%"), "A 10%");
  EXPECT_EQ(labeler_.feed(a_, "\r20%"), "\rA 20%");
  EXPECT_EQ(labeler_.feed(a_, "\n30%\r"), "\nA 30%\r");
  EXPECT_EQ(labeler_.feed(a_, "40%\r"), "A 40%\r");
  EXPECT_EQ(labeler_.finish(a_), "\n");
}

TEST_F(LineLabelerTest, AnotherSourceCutsInOnALineOfItsOwn) {
  EXPECT_EQ(labeler_.feed(a_, "\r10%"), "A 10%");
  EXPECT_EQ(labeler_.feed(b_, "joined\n"), "\nB joined\n");
  EXPECT_EQ(labeler_.feed(a_, "\r20%"), "A 20%");
  EXPECT_EQ(labeler_.feed(b_, "\r5%"), "\nB 5%");
  EXPECT_EQ(labeler_.feed(a_, "\n"), "");
  EXPECT_EQ(labeler_.finish(b_), "\n");
}

TEST_F(LineLabelerTest, DoesNotHoldAnEndlessLine) {
  const std::string long_text(LineLabeler::kMostBytesHeld, 'x');
  EXPECT_TRUE(labeler_.feed(a_, long_text) == "A " + long_text);
  EXPECT_TRUE(labeler_.feed(a_, long_text) == long_text);
  EXPECT_EQ(labeler_.feed(b_, "hello\n"), "\nB hello\n");
  EXPECT_EQ(labeler_.feed(a_, "rest\n"), "A rest\n");
}

}  // namespace
}  // namespace lockstep::internal::cli
