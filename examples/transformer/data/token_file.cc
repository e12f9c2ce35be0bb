#include "lockstep/examples/transformer/data/token_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <string_view>
#include <system_error>
#include <utility>

#include <optional>
#include "lockstep/examples/transformer/data/file_kinds.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;

// Well below the usual limit of 1,024 descriptors, which sockets need too.
constexpr std::size_t kMaxOpenStreams = 128;

// Enough for any header of NumPy's that describes integers.
constexpr std::int64_t kStartBytes = 4096;
constexpr std::int64_t kLargest16BitVocabulary = 1 << 16;

struct LlmcFormat {
  std::int64_t magic;
  std::int64_t version;
  std::int64_t token_bytes;
};
constexpr auto kLlmcFormats = std::to_array<LlmcFormat>({{20240520, 1, 2}, {20240801, 7, 4}});
constexpr std::int64_t kLlmcHeaderBytes = 1024;

// The index has this, a version (8 bytes), a dtype (1), and counts of sequences and documents (8
// each). Then come each sequence's length (4), each one's byte offset (8), the documents' bounds
// (8), and perhaps each sequence's mode (1).
constexpr std::string_view kMegatronMagic("MMIDIDX\0\0", 9);
constexpr std::int64_t kMegatronHeaderBytes = 34;

struct MegatronDtype {
  std::int64_t code;
  std::int64_t bytes;
  bool is_signed;
};
constexpr auto kMegatronDtypes = std::to_array<MegatronDtype>(
    {{1, 1, false}, {2, 1, true}, {3, 2, true}, {4, 4, true}, {5, 8, true}, {8, 2, false}});

// Little-endian, of 1 to 8 bytes.
std::int64_t integer(std::string_view bytes, bool is_signed = true) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, bytes.data(), bytes.size());
  const std::size_t unused = is_signed ? 64 - (8 * bytes.size()) : 0;
  return static_cast<std::int64_t>(bits << unused) >> unused;
}

bool looks_wider_than_16_bits(std::string_view start) {
  constexpr int kEnoughEvidence = 8;
  int evidence = 0;
  for (; start.size() >= 4; start.remove_prefix(4)) {
    if (integer(start.substr(2, 2)) != 0) return false;
    if (integer(start.substr(0, 2)) != 0) ++evidence;
  }
  return evidence >= kEnoughEvidence;
}

bool is_there(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

template <typename... Parts>
[[noreturn]] void refuse(const fs::path& path, const Parts&... why) {
  fail("data file '", path.string(), "' ", why...);
}

}  // namespace

std::int64_t OpenFiles::size(const fs::path& path) {
  const std::int64_t bytes = stream(path).seekg(0, std::ios::end).tellg();
  if (bytes < 0) fail("cannot find the size of data file '", path.string(), "'");
  return bytes;
}

std::string OpenFiles::read(const fs::path& path, std::int64_t offset, std::int64_t count) {
  std::string bytes(count, '\0');
  if (!stream(path).seekg(offset).read(bytes.data(), count)) {
    streams_.erase(path.native());
    refuse(path, "is truncated: cannot read ", count, " bytes at byte ", offset);
  }
  return bytes;
}

std::ifstream& OpenFiles::stream(const fs::path& path) {
  if (const auto found = streams_.find(path.native()); found != streams_.end())
    return found->second;
  if (streams_.size() == kMaxOpenStreams) streams_.clear();
  std::ifstream stream(path, std::ios::binary);
  if (!stream) fail("cannot read data file '", path.string(), "': ", std::strerror(errno));
  return streams_.emplace(path.native(), std::move(stream)).first->second;
}

TokenFile::TokenFile(fs::path path, SampleFormat format, OpenFiles& files)
    : path_(std::move(path)), format_(format) {
  const std::int64_t bytes = files.size(path_);
  const bool is_bin = path_.extension() == ".bin";
  if (is_bin && is_there(beside(".idx"))) {
    open_megatron(bytes, files);
    if (is_there(beside(".mask"))) open_mask(files);
    return;
  }
  if (is_bin && is_there(beside(".mask")))
    refuse(beside(".idx"), "is missing, and the .mask beside it needs it");
  const std::string start = files.read(path_, 0, std::min(bytes, kStartBytes));
  if (open_npy(bytes, start)) return;
  if (!is_token_file(path_)) {
    refuse_container(path_, start);
    tokens_ = bytes;
  } else if (!open_llmc(bytes, files)) {
    open_headerless(bytes, start);
  }
}

std::int64_t TokenFile::sample_count() const {
  if (is_masked_) return sequences_;
  return (std::max<std::int64_t>(tokens_ - 1, 0) + format_.seq_len - 1) / format_.seq_len;
}

Sample TokenFile::read(std::int64_t index, OpenFiles& files) const {
  const std::int64_t start = index * format_.seq_len;
  const Span span = is_masked_ ? sequence(index, files)
                               : Span{start, std::min(format_.seq_len + 1, tokens_ - start)};
  const std::int64_t offset = header_bytes_ + (span.first * token_bytes_);
  const std::string bytes = files.read(path_, offset, span.count * token_bytes_);
  Sample sample;
  for (std::int64_t at = 0; at < std::ssize(bytes); at += token_bytes_) {
    const std::int64_t token =
        integer(std::string_view(bytes).substr(at, token_bytes_), is_signed_);
    if (token < 0 || token >= format_.vocab_size) {
      refuse(path_, "has token ", token, " at byte ", offset + at,
             ", beyond the model's vocabulary of ", format_.vocab_size);
    }
    sample.tokens.push_back(token);
  }
  if (!is_masked_) return sample;
  for (const char mark : files.read(beside(".mask"), span.first, span.count)) {
    sample.is_target.push_back(mark != 0);
  }
  if (span.count < 2 ||
      std::count(sample.is_target.begin() + 1, sample.is_target.end(), true) == 0) {
    refuse(beside(".mask"), "leaves sequence ", index, " without a target");
  }
  return sample;
}

void TokenFile::open_megatron(std::int64_t bytes, OpenFiles& files) {
  const fs::path index = beside(".idx");
  const std::string header_text = files.read(index, 0, kMegatronHeaderBytes);
  const std::string_view header = header_text;
  if (!header.starts_with(kMegatronMagic) || integer(header.substr(9, 8)) != 1) {
    refuse(index, "is no Megatron index of version 1");
  }
  const std::int64_t code = integer(header.substr(17, 1));
  const auto* dtype = std::ranges::find(kMegatronDtypes, code, &MegatronDtype::code);
  if (dtype == kMegatronDtypes.end()) refuse(index, "has dtype ", code, ", which is no integer");
  token_bytes_ = dtype->bytes;
  is_signed_ = dtype->is_signed;
  tokens_ = bytes / token_bytes_;

  sequences_ = integer(header.substr(18, 8));
  const std::int64_t bounds = integer(header.substr(26, 8));
  const std::int64_t size = files.size(index);
  const auto fits = [size](std::int64_t count) { return count >= 0 && count <= size / 8; };
  const std::int64_t modes = fits(sequences_) && fits(bounds)
                                 ? size - kMegatronHeaderBytes - (12 * sequences_) - (8 * bounds)
                                 : -1;
  if (modes < 0 || (modes != 0 && modes != sequences_)) {
    refuse(index, "has ", size, " bytes, which does not fit the ", sequences_,
           " sequences that its header claims");
  }
  const Span last = sequences_ > 0 ? sequence(sequences_ - 1, files) : Span();
  if (const std::int64_t described = (last.first + last.count) * token_bytes_; described != bytes) {
    refuse(path_, "has ", bytes, " bytes, but its index describes ", described);
  }
}

bool TokenFile::open_npy(std::int64_t bytes, std::string_view start) {
  const std::optional<NpyHeader> header = parse_npy_header(path_, start);
  if (!header) return false;
  header_bytes_ = header->bytes;
  token_bytes_ = header->token_bytes;
  is_signed_ = header->is_signed;
  tokens_ = (bytes - header_bytes_) / token_bytes_;
  if (header->tokens * static_cast<double>(token_bytes_) !=
      static_cast<double>(bytes - header_bytes_)) {
    refuse(path_, "has ", bytes, " bytes, which does not fit the ", header->tokens,
           " tokens that its header claims");
  }
  return true;
}

void TokenFile::open_headerless(std::int64_t bytes, std::string_view start) {
  if (format_.token_bits == 0 && format_.vocab_size > kLargest16BitVocabulary) {
    refuse(path_, "has no header, and 16 bits cannot hold the model's vocabulary of ",
           format_.vocab_size, ": give --token_bits=32, or 16 if that is what it has");
  }
  if (format_.token_bits == 0 && looks_wider_than_16_bits(start)) {
    refuse(path_,
           "has no header, and read as 16 bits, every second token is 0: give --token_bits=32 or "
           "64, or 16 if that is meant");
  }
  token_bytes_ = format_.token_bits == 0 ? 2 : format_.token_bits / 8;
  tokens_ = bytes / token_bytes_;
  if (bytes % token_bytes_ != 0)
    refuse(path_, "has no header and an odd size, so it is not of ", 8 * token_bytes_,
           "-bit tokens");
}

bool TokenFile::open_llmc(std::int64_t bytes, OpenFiles& files) {
  const std::int64_t magic = bytes >= 4 ? integer(files.read(path_, 0, 4)) : 0;
  const auto* llmc = std::ranges::find(kLlmcFormats, magic, &LlmcFormat::magic);
  if (llmc == kLlmcFormats.end()) return false;
  if (const std::int64_t version = integer(files.read(path_, 4, 4)); version != llmc->version) {
    refuse(path_, "has llm.c's header with version ", version, ", not ", llmc->version);
  }
  header_bytes_ = kLlmcHeaderBytes;
  token_bytes_ = llmc->token_bytes;
  tokens_ = integer(files.read(path_, 8, 4), /*is_signed=*/false);
  if (const std::int64_t described = header_bytes_ + (tokens_ * token_bytes_); described != bytes) {
    refuse(path_, described > bytes ? "is truncated: it " : "", "has ", bytes,
           " bytes, but its header describes ", described);
  }
  return true;
}

void TokenFile::open_mask(OpenFiles& files) {
  if (const std::int64_t marks = files.size(beside(".mask")); marks != tokens_) {
    refuse(beside(".mask"), "has ", marks, " bytes for ", tokens_, " tokens");
  }
  is_masked_ = true;
  // Cutting an example would lose its response, so say so now and not in the middle of an epoch.
  const std::int64_t longest =
      sequences_ == 0 ? 0 : std::int64_t{std::ranges::max(example_lengths(files))} + 1;
  if (longest > format_.seq_len + 1) {
    refuse(path_, "has an example of ", longest, " tokens: give --seq_len=", longest - 1,
           ", or tokenise it with --max_tokens=", format_.seq_len + 1);
  }
}

std::vector<std::int32_t> TokenFile::example_lengths(OpenFiles& files) const {
  if (!is_masked_) return {};
  const std::string bytes = files.read(beside(".idx"), kMegatronHeaderBytes, 4 * sequences_);
  std::vector<std::int32_t> lengths;
  for (std::size_t at = 0; at < bytes.size(); at += 4) {
    // One that is too short is refused when it is read.
    lengths.push_back(static_cast<std::int32_t>(
        std::max<std::int64_t>(integer(std::string_view(bytes).substr(at, 4)) - 1, 1)));
  }
  return lengths;
}

TokenFile::Span TokenFile::sequence(std::int64_t index, OpenFiles& files) const {
  const fs::path path = beside(".idx");
  const std::int64_t count = integer(files.read(path, kMegatronHeaderBytes + (4 * index), 4));
  const std::int64_t offset =
      integer(files.read(path, kMegatronHeaderBytes + (4 * sequences_) + (8 * index), 8));
  if (count < 0 || offset < 0 || offset % token_bytes_ != 0 ||
      (is_masked_ && count > format_.seq_len + 1)) {
    refuse(path, "has no valid length and offset for sequence ", index);
  }
  if (offset / token_bytes_ > tokens_ - count) {
    refuse(path_, "is truncated: its index has sequence ", index, " end beyond its ", tokens_,
           " tokens");
  }
  return {offset / token_bytes_, count};
}

fs::path TokenFile::beside(const char* extension) const {
  return fs::path(path_).replace_extension(extension);
}

bool is_companion_file(const fs::path& path) {
  return (path.extension() == ".idx" || path.extension() == ".mask") &&
         is_there(fs::path(path).replace_extension(".bin"));
}

}  // namespace transformer
