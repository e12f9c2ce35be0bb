#include "lockstep/fsdp/checkpoint/slices.h"

#include <c10/util/accumulate.h>

#include "absl/strings/str_cat.h"

namespace lockstep::internal {

std::vector<Slice> slices_of(const Parameter& parameter) {
  if (parameter.stored_as.empty()) return {};
  std::vector<std::int64_t> shape(parameter.whole_shape.begin() + 1, parameter.whole_shape.end());
  if (!shape.empty()) shape.front() /= std::ssize(parameter.stored_as);
  const std::int64_t size = c10::multiply_integers(shape);
  const std::string layer = parameter.name.substr(0, parameter.name.rfind('.') + 1);
  std::vector<Slice> slices;
  for (std::int64_t expert = 0; expert < parameter.whole_shape.front(); ++expert) {
    for (const std::string& name : parameter.stored_as) {
      const std::int64_t begin = std::ssize(slices) * size;
      slices.push_back({absl::StrCat(layer, expert, ".", name), shape, {begin, begin + size}});
    }
  }
  return slices;
}

}  // namespace lockstep::internal
