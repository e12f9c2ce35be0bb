#include "lockstep/tests/fuzz/parsers.h"

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "absl/strings/str_split.h"
#include "lockstep/collectives/error.h"
#include "lockstep/examples/transformer/data/batch.h"
#include "lockstep/examples/transformer/data/token_file.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/fsdp/checkpoint/format/safetensors.h"
#include "lockstep/tools/transformer/model_config.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;

// Between the files of one input.
constexpr char kSeparator[] = "\n--\n";

const fs::path& folder() {
  static const fs::path path = [] {
    fs::path made = fs::temp_directory_path() / ("fuzz-" + std::to_string(getpid()));
    fs::create_directories(made);
    return made;
  }();
  return path;
}

fs::path store(const char* name, std::string_view bytes) {
  fs::remove(folder() / name);
  std::ofstream(folder() / name, std::ios::binary) << bytes;
  return folder() / name;
}

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong: %s\n", what);
  std::abort();
}

// Any other exception is a finding.
bool accepts(const std::function<void()>& parse) {
  const auto refused = [](const char* message) {
    require(std::string_view(message).find(folder().native()) != std::string_view::npos, message);
    return false;
  };
  try {
    parse();
    return true;
  } catch (const Error& error) {
    return refused(error.what_without_backtrace());
  } catch (const std::runtime_error& error) {
    return refused(error.what());
  }
}

std::vector<internal::StoredTensor> indexed_tensors(const std::filesystem::path& path) {
  const internal::SafetensorsIndex index = internal::read_safetensors_index(path);
  std::vector<internal::StoredTensor> found;
  for (const auto& file : index.files()) {
    for (const auto& tensor : internal::read_safetensors_header(file)) found.push_back(tensor);
  }
  return index.select(found);
}

void check_within_files(const std::vector<internal::StoredTensor>& tensors) {
  for (const internal::StoredTensor& tensor : tensors) {
    require(
        tensor.offset >= 8 && tensor.bytes() >= 0 &&
            tensor.offset + tensor.bytes() <= static_cast<std::int64_t>(fs::file_size(tensor.file)),
        "a tensor lies outside its file");
    require(tensor.file.lexically_normal().native().starts_with(folder().native()),
            "a file lies outside the folder");
  }
}

// An input is an index and then its file, or the file alone.
bool parse_safetensors(std::string_view input) {
  const std::vector<std::string_view> parts = absl::StrSplit(input, absl::MaxSplits(kSeparator, 1));
  const fs::path file = store("a", parts.back());
  return accepts([&] {
    check_within_files(parts.size() == 1 ? internal::read_safetensors_header(file)
                                         : indexed_tensors(store("index", parts[0])));
  });
}

bool parse_manifest(std::string_view input) {
  return accepts([&] {
    const std::string text = manifest_text(internal::read_manifest(store("manifest", input)));
    require(manifest_text(internal::read_manifest(store("manifest", text))) == text,
            "no round trip");
  });
}

// An input is a .bin, and perhaps its .idx and .mask.
bool parse_tokens(std::string_view input) {
  constexpr transformer::SampleFormat kFormat{.seq_len = 4, .vocab_size = 1000};
  const std::vector<std::string_view> parts = absl::StrSplit(input, absl::MaxSplits(kSeparator, 2));
  const char* const names[] = {"a.bin", "a.idx", "a.mask"};
  for (const char* name : names) fs::remove(folder() / name);
  for (std::size_t i = 0; i < parts.size(); ++i) store(names[i], parts[i]);
  return accepts([&] {
    transformer::OpenFiles files;
    const transformer::TokenFile file(folder() / "a.bin", kFormat, files);
    for (std::int64_t i = 0; i < file.sample_count(); ++i) {
      const transformer::Sample sample = file.read(i, files);
      require(sample.tokens.size() >= 2 && std::ssize(sample.tokens) <= kFormat.seq_len + 1,
              "a sample's length");
      require(transformer::make_batch({{sample}}).target_count > 0, "no target");
      for (const auto token : sample.tokens)
        require(token >= 0 && token < kFormat.vocab_size, "a token");
    }
  });
}

bool parse_config(std::string_view input) {
  return accepts([&] {
    const transformer::ModelConfig config =
        transformer::find_model_config(store("config.json", input));
    require(config.vocab_size() > 0 && config.positions() > 0 && config.width() > 0, "a size");
    try {
      transformer::find_model_config(store("config.json", config.json("float32")));
    } catch (const std::exception& error) {
      require(false, error.what());
    }
  });
}

template <typename... Numbers>
std::string packed(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof(numbers)) + ...);
}

std::vector<std::string> safetensors_seeds() {
  const std::string file =
      internal::safetensors_header(
          {{"w", c10::kFloat, {2, 1}}, {"e", c10::kLong, {0}}, {"s", c10::kHalf}}) +
      std::string(10, 'x');
  return {file, internal::safetensors_index({{"w", "a"}, {"s", "a"}}, 10) + kSeparator + file};
}

std::vector<std::string> token_seeds() {
  const std::string tokens = packed<short, short, short, short, short, short>(1, 2, 3, 999, 5, 6);
  const std::string megatron = tokens + kSeparator + std::string("MMIDIDX\0\0", 9) +
                               packed(1L, '\x08', 2L, 2L, 2, 4, 0L, 4L, 0L, 2L);
  return {tokens, packed(20240520, 1, 6) + std::string(1012, '\0') + tokens,
          packed(20240801, 7, 2) + std::string(1012, '\0') + packed(7, 8), megatron,
          megatron + kSeparator + std::string("\0\1\0\0\1\1", 6)};
}

}  // namespace

const std::map<std::string, FuzzTarget>& fuzz_targets() {
  static const std::map<std::string, FuzzTarget> targets = {
      {"safetensors", {parse_safetensors, safetensors_seeds()}},
      {"manifest",
       {parse_manifest, {internal::manifest_text({3, 2, {{"a/b", {9, {1}}}, {"c", {}}}})}}},
      {"tokens", {parse_tokens, token_seeds()}},
      {"config",
       {parse_config,
        {R"({"n_embd":8,"n_head":2,"n_inner":null,"attn_pdrop":0.5,"activation_function":"gelu_new"})",
         R"({"model_type":"llama","hidden_size":8,"num_attention_heads":2,"num_key_value_heads":1,)"
         R"("head_dim":4,"pad_token_id":-1,"mlp_bias":true,"rope_theta":5,"rope_scaling":)"
         R"({"rope_type":"llama3","factor":8,"low_freq_factor":1,"high_freq_factor":4}})",
         R"({"model_type":"llama","rope_parameters":{"type":"linear","factor":2}})"}}},
  };
  return targets;
}

}  // namespace lockstep::testing
