#include "lockstep/offload/io/file.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "lockstep/collectives/error.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;

using RemovePathTest = testing::ScratchTest;

TEST_F(RemovePathTest, RemovesATreeButNotWhatItLinksTo) {
  fs::create_directories(folder_ / "tree/a/b");
  fs::create_directories(folder_ / "kept");
  std::ofstream(folder_ / "tree/a/b/file") << "doomed";
  std::ofstream(folder_ / "kept/file") << "kept";
  fs::create_symlink(folder_ / "kept", folder_ / "tree/a/link");
  fs::create_symlink(folder_ / "nowhere", folder_ / "tree/dangling");
  fs::create_symlink(folder_ / "kept", folder_ / "link");

  for (const char* name : {"tree", "link", "missing"}) {
    remove_path(folder_ / name);
    EXPECT_FALSE(fs::exists(fs::symlink_status(folder_ / name))) << name;
  }
  EXPECT_TRUE(fs::exists(folder_ / "kept/file"));
}

TEST_F(RemovePathTest, AFailureIsAnError) {
  fs::create_symlink("loop", folder_ / "loop");
  EXPECT_FALSE(try_remove_path(folder_ / "loop/below"));
  EXPECT_THROW(remove_path(folder_ / "loop/below"), Error);
}

}  // namespace
}  // namespace lockstep::internal
