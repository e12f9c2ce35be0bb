#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "lockstep/examples/transformer/data/loader.h"
#include "lockstep/examples/transformer/options.h"

namespace transformer {

/// How far a run has come.
struct RunPosition {
  std::int64_t step = 0;
  DataPosition data{};
};

/// What a checkpoint says of the run that saved it. docs/checkpoint-format.md describes it.
struct RunRecord {
  static constexpr char kName[] = "trainer";
  static constexpr char kIdFile[] = ".lockstep_run";  ///< In an export.

  /// Throws if `text` is no record.
  static RunRecord parse(const std::string& text);
  /// Throws a lockstep::DamagedFile, or another error if the trainer did not save the checkpoint.
  static RunRecord read(const std::filesystem::path& checkpoint);
  std::string text() const;
  /// One word that tells runs and their steps apart.
  std::string id() const;

  RunPosition position{};
  std::uint64_t data_order = 0;  ///< Loader::fingerprint
  std::string model{};           ///< ModelConfig::signature
  /// These are missing in format version 1.
  std::optional<std::uint64_t> data_content{};
  std::optional<std::uint64_t> base{};  ///< Also in a run that started afresh.
  RunFlags flags{};
  bool is_merged = false;
  /// These are missing before version 3.
  std::string base_folder{};  ///< Absolute.
  bool has_frozen = true;     ///< Without, the base is needed.
};

}  // namespace transformer
