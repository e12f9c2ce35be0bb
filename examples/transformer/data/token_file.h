#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include <string_view>
#include <vector>
#include "absl/container/flat_hash_map.h"
#include "lockstep/examples/transformer/data/dataset.h"

namespace transformer {

/// Reads parts of many files, of which it keeps a few open.
///
/// Files are read on demand rather than mapped: no page of theirs stays in this process, and one
/// that shrinks gives an error instead of SIGBUS.
class OpenFiles {
 public:
  std::int64_t size(const std::filesystem::path& path);
  std::string read(const std::filesystem::path& path, std::int64_t offset, std::int64_t count);

 private:
  std::ifstream& stream(const std::filesystem::path& path);

  absl::flat_hash_map<std::string, std::ifstream> streams_;
};

/// A file of tokens, and its division into samples.
///
/// A `.bin` is Megatron's if it has an `.idx` beside it, llm.c's if it starts with that header, and
/// otherwise nanoGPT's, with no header. A `.npy` is NumPy's, or has no header. Any other file is
/// text, a token per byte. Sample i starts at token i * seq_len and ends on the first token of the
/// next, so every token but the file's first is a target exactly once.
///
/// A Megatron file may also have a `.mask`, with a byte per token that is 0 unless the token is a
/// target. Each of its sequences is then one sample.
class TokenFile {
 public:
  /// Throws unless the file's size agrees with its header or index.
  TokenFile(std::filesystem::path path, SampleFormat format, OpenFiles& files);

  std::int64_t sample_count() const;
  Sample read(std::int64_t index, OpenFiles& files) const;
  /// The predictions in each sequence, if it has a mask.
  std::vector<std::int32_t> example_lengths(OpenFiles& files) const;

 private:
  struct Span {
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  void open_megatron(std::int64_t bytes, OpenFiles& files);
  // These return whether the file is of their kind.
  bool open_npy(std::int64_t bytes, std::string_view start);
  bool open_llmc(std::int64_t bytes, OpenFiles& files);
  void open_headerless(std::int64_t bytes, std::string_view start);
  void open_mask(OpenFiles& files);
  Span sequence(std::int64_t index, OpenFiles& files) const;
  std::filesystem::path beside(const char* extension) const;

  std::filesystem::path path_;
  SampleFormat format_;
  std::int64_t header_bytes_ = 0;
  std::int64_t token_bytes_ = 1;
  bool is_signed_ = false;
  std::int64_t tokens_ = 0;
  std::int64_t sequences_ = 0;
  bool is_masked_ = false;
};

/// Whether this is the `.idx` or `.mask` of a `.bin`.
bool is_companion_file(const std::filesystem::path& path);

}  // namespace transformer
