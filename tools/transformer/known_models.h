#pragma once

#include <span>
#include <string_view>

namespace transformer {

/// A published model's shape, so that it can be planned for or built afresh with no download.
struct KnownModel {
  std::string_view name;
  /// Those of its config.json that bear on its shape and its positions.
  std::string_view settings;
};

std::span<const KnownModel> known_models();

}  // namespace transformer
