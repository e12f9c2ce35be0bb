#include "lockstep/fsdp/checkpoint/format/manifest.h"

#include <algorithm>
#include <optional>
#include <system_error>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/checkpoint/format/json.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr char kFormatName[] = "lockstep-checkpoint";

std::uint32_t checksum_of(std::string_view bytes) {
  return static_cast<std::uint32_t>(absl::ComputeCrc32c(bytes));
}

FileRecord parse_record(const JsonFile& file, const json& entry) {
  FileRecord record{.bytes = file.count(entry, "bytes")};
  for (const json& checksum : file.array(entry, "crc32c")) {
    record.checksums.push_back(static_cast<std::uint32_t>(file.as_count(checksum, "crc32c")));
  }
  if (std::ssize(record.checksums) !=
      (record.bytes + kChecksumBlockBytes - 1) / kChecksumBlockBytes) {
    file.fail("a file's checksums do not cover its size");
  }
  return record;
}

void check_block(const File& file, const FileRecord& record, std::int64_t block) {
  const std::int64_t begin = block * kChecksumBlockBytes;
  const std::int64_t end = std::min(begin + kChecksumBlockBytes, record.bytes);
  if (checksum_of(file.read(begin, end - begin)) != record.checksums.at(block)) {
    fail_damaged(file.path(), absl::StrCat("bytes ", begin, " to ", end,
                                           " do not match the checksum that they were saved with"));
  }
}

}  // namespace

void FileRecord::extend(std::string_view more) {
  while (!more.empty()) {
    const std::int64_t used = bytes % kChecksumBlockBytes;
    if (used == 0) checksums.push_back(0);
    const std::string_view part = more.substr(0, kChecksumBlockBytes - used);
    checksums.back() =
        static_cast<std::uint32_t>(absl::ExtendCrc32c(absl::crc32c_t(checksums.back()), part));
    bytes += std::ssize(part);
    more.remove_prefix(part.size());
  }
}

std::string manifest_text(const Manifest& manifest) {
  json contents = {{"serial", manifest.serial},
                   {"ranks", manifest.ranks},
                   {"finite", manifest.is_finite},
                   {"version", kFormatVersion},
                   {"files", json::object()}};
  for (const auto& [name, record] : manifest.files) {
    contents["files"][name] = {{"bytes", record.bytes}, {"crc32c", record.checksums}};
  }
  const nlohmann::ordered_json whole = {{"format", kFormatName},
                                        {"version", kFormatVersion},
                                        {"crc32c", checksum_of(contents.dump())},
                                        {"contents", contents}};
  std::string text = whole.dump();
  if (text.size() > kMaxJsonBytes) throw Error("the checkpoint is too large for its manifest");
  return text;
}

Manifest read_manifest(const fs::path& path) {
  if (std::error_code error; !fs::exists(path, error) && !error)
    fail_damaged(path, "it is missing");
  const JsonFile file(path, read_file(path, kMaxJsonBytes));
  if (file.text(file.root(), "format") != kFormatName) file.fail("it is of another format");
  const std::int64_t version = file.count(file.root(), "version");
  if (version > kFormatVersion) {
    throw Error(absl::StrCat("'", path.string(), "' has format version ", version,
                             ", and this release of Lockstep reads up to ", kFormatVersion,
                             "; use a newer one"));
  }
  if (version == 0) file.fail("there is no format version 0");

  const json& contents = file.object(file.root(), "contents");
  Manifest manifest{file.count(contents, "serial"), file.count(contents, "ranks")};
  manifest.is_finite = !contents.contains("finite") || contents["finite"] == true;
  const json& files = file.object(contents, "files");
  for (const auto& item : files.items()) {
    file.require_inside(item.key());
    manifest.files[item.key()] = parse_record(file, file.object(files, item.key()));
  }
  if (file.count(file.root(), "crc32c") != checksum_of(contents.dump())) {
    file.fail("it does not match its own checksum");
  }
  if ((version >= 3 || contents.contains("version")) && file.count(contents, "version") != version)
    file.fail("it names two format versions");
  return manifest;
}

void check_size(const fs::path& path, const FileRecord& record) {
  std::error_code error;
  const auto bytes = static_cast<std::int64_t>(fs::file_size(path, error));
  if (error == std::errc::no_such_file_or_directory) fail_damaged(path, "it is missing");
  if (error) fail_io("read", path, error.value());
  if (bytes != record.bytes) {
    fail_damaged(path, absl::StrCat(bytes < record.bytes ? "it is truncated: " : "", "it has ",
                                    bytes, " bytes, and was saved with ", record.bytes));
  }
}

void check_bytes(const fs::path& path, const FileRecord& record, std::int64_t begin,
                 std::int64_t end) {
  check_size(path, record);
  const File file = File::open_to_read(path);
  for (auto block = begin / kChecksumBlockBytes; block * kChecksumBlockBytes < end; ++block) {
    check_block(file, record, block);
  }
}

}  // namespace lockstep::internal
