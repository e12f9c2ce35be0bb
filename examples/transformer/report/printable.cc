#include "lockstep/examples/transformer/report/printable.h"

#include <algorithm>
#include <cctype>

#include "nlohmann/json.hpp"

namespace transformer {

std::string printable(const std::string& bytes) {
  using nlohmann::json;
  // The JSON writer knows how to replace invalid UTF-8.
  const std::string quoted =
      json(bytes).dump(/*indent=*/-1, ' ', /*ensure_ascii=*/false, json::error_handler_t::replace);
  auto text = json::parse(quoted).get<std::string>();
  std::ranges::replace_if(
      text, [](unsigned char c) { return std::iscntrl(c) != 0 && c != '\n' && c != '\t'; }, '?');
  return text;
}

}  // namespace transformer
