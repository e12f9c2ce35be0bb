#include <gmock/gmock.h>

#include <cstdint>

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/fsdp/checkpoint/format/safetensors.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::internal {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using testing::write_bytes;
using Format = testing::ScratchTest;

std::string length(std::uint64_t bytes) { return {reinterpret_cast<const char*>(&bytes), 8}; }

std::string file_of(const std::string& header, int data_bytes) {
  return length(header.size()) + header + std::string(data_bytes, 'x');
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets,
                  const std::string& dtype = "F32") {
  return "\"" + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + "}";
}

TEST_F(Format, AHeaderThatLiesIsRefused) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "truncated"},
      {"version https://git-lfs", "git lfs pull"},
      {length(1ULL << 60) + "{}", "over the limit"},
      {length(99) + "{}", "truncated"},
      {file_of("[]", 0), "no valid JSON object"},
      {file_of(std::string(100'000, '['), 0), "nested"},
      {file_of("{" + entry("a", "[2]", "[0,8]") + "}", 7), "truncated"},
      {file_of("{" + entry("a", "[2]", "[0,8]") + "}", 9), "its header describes"},
      {file_of("{" + entry("a", "[3]", "[0,8]") + "}", 8), "its shape needs 12"},
      {file_of("{" + entry("a", "[-2]", "[0,8]") + "}", 8), "whole number"},
      {file_of("{" + entry("a", "[2]", "[0]") + "}", 8), "two data_offsets"},
      {file_of("{" + entry("a", "[2]", "[0,8]", "F4") + "}", 8), "unknown dtype F4"},
      {file_of("{" + entry("a", "[4294967296,4294967296]", "[0,0]") + "}", 0), "too large"},
      {file_of("{" + entry("a", "[2]", "[0,8]") + "," + entry("b", "[2]", "[4,12]") + "}", 12),
       "overlaps"},
      {file_of(R"({"a":1})", 0), "'a' is missing or is no valid object"},
  };
  for (const auto& [bytes, message] : cases) {
    write_bytes(folder_ / "bad.safetensors", bytes);
    EXPECT_THAT(
        [&] { read_safetensors_header(folder_ / "bad.safetensors"); },
        ThrowsMessage<DamagedFile>(AllOf(HasSubstr("bad.safetensors"), HasSubstr(message))));
  }
}

TEST_F(Format, AnIndexStaysInItsFolderButMayUseLinks) {
  write_bytes(folder_ / "blob", file_of("{" + entry("a", "[2]", "[0,8]") + "}", 8));
  const std::filesystem::path index = folder_ / "snapshot/index.json";
  const auto read = [&](const std::string& tensor, const std::string& file) {
    write_bytes(index,
                "\xEF\xBB\xBF{\r\n\r\n\"weight_map\": {\"" + tensor + "\": \"" + file + "\"}}\r\n");
    const SafetensorsIndex listed = read_safetensors_index(index);
    std::vector<StoredTensor> found;
    for (const auto& file : listed.files()) {
      for (const StoredTensor& tensor : read_safetensors_header(file)) found.push_back(tensor);
    }
    return listed.select(found);
  };
  for (const std::string& file :
       {std::string("../blob"), std::string("a/../../blob"), (folder_ / "blob").string()}) {
    EXPECT_THAT([&] { read("a", file); }, ThrowsMessage<Error>(HasSubstr("outside its folder")));
  }
  EXPECT_THAT([&] { read("a", "link"); }, ThrowsMessage<Error>(HasSubstr("link': No such file")));
  // As in Hugging Face's cache.
  std::filesystem::create_symlink("../blob", folder_ / "snapshot/link");
  EXPECT_THAT(read("a", "link").at(0).shape, ElementsAre(2));
  EXPECT_THAT([&] { read("b", "link"); }, ThrowsMessage<Error>(HasSubstr("which lacks it")));
}

TEST_F(Format, ChecksumsAreCrc32cOfEachBlock) {
  FileRecord record;
  record.extend(std::string(kChecksumBlockBytes - 1, 'x'));
  record.extend("x1234");
  record.extend("56789");
  EXPECT_EQ(record.bytes, kChecksumBlockBytes + 9);
  EXPECT_THAT(record.checksums,
              ElementsAre(::testing::_, 0xE3069283));  // The standard's check value.
}

TEST_F(Format, NoFlippedBitInAManifestGoesUnnoticed) {
  const std::string good = manifest_text({.serial = 7, .ranks = 2, .files = {{"a/b", {9, {123}}}}});
  write_bytes(folder_ / "manifest.json", good);
  EXPECT_EQ(read_manifest(folder_ / "manifest.json").files.at("a/b").bytes, 9);
  for (std::size_t bit = 0; bit < 8 * good.size(); ++bit) {
    std::string bad = good;
    bad[bit / 8] = static_cast<char>(bad[bit / 8] ^ (1 << (bit % 8)));
    write_bytes(folder_ / "manifest.json", bad);
    EXPECT_THROW(read_manifest(folder_ / "manifest.json"), Error) << bad;
  }
}

}  // namespace
}  // namespace lockstep::internal
