#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

namespace lockstep::testing {

// A test with an empty folder, whose name has a space and an accent.
class ScratchTest : public ::testing::Test {
 protected:
  void SetUp() override { clear(); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  void clear() const {
    std::filesystem::remove_all(folder_);
    std::filesystem::create_directories(folder_);
  }

  const std::filesystem::path folder_ =
      std::filesystem::path(::testing::TempDir()) / ("essai é " + std::to_string(getpid()));
};

inline std::string read_bytes(const std::filesystem::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

inline void write_bytes(const std::filesystem::path& path, const std::string& bytes) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace lockstep::testing
