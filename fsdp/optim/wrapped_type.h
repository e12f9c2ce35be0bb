// What Optimizer::wrap learns from its template arguments. Nothing here is for users.

#pragma once

#include <torch/optim/optimizer.h>
#include <cstddef>
#include <functional>
#include <memory>
#include <typeinfo>
#include <vector>

namespace lockstep::internal {

// Which of a type and its bases implements saving.
struct Saver {
  const std::type_info* type = nullptr;  // Null if that is the type itself, in private.
  bool misses_members = false;           // The type has members that this base does not.
};

template <typename Type, typename Base>
Saver saver_of(void (Base::* /*save*/)(torch::serialize::OutputArchive&) const) {
  return {&typeid(Base), sizeof(Type) > sizeof(Base)};
}

// The first of each pair is chosen if it can name the function.
template <typename Type>
auto optimizer_saver(int /*preferred*/) -> decltype(saver_of<Type>(&Type::save)) {
  return saver_of<Type>(&Type::save);
}
template <typename Type>
Saver optimizer_saver(char /*otherwise*/) {
  return {};
}

template <typename Type>
auto options_saver(int /*preferred*/) -> decltype(saver_of<Type>(&Type::serialize)) {
  return saver_of<Type>(&Type::serialize);
}
template <typename Type>
Saver options_saver(char /*otherwise*/) {
  return {};
}

struct OptionsType {
  template <typename Options>
  static OptionsType of() {
    return {&typeid(Options), sizeof(Options), options_saver<Options>(0)};
  }

  const std::type_info* type;
  std::size_t bytes;
  Saver saver;
};

struct WrappedType {
  using Group = torch::optim::OptimizerParamGroup;

  template <typename Type, typename Options>
  static WrappedType of(const Options& defaults) {
    return {&typeid(Type), optimizer_saver<Type>(0), OptionsType::of<Options>(),
            [defaults](const std::vector<Group>& groups) {
              return std::make_unique<Type>(groups, defaults);
            },
            // It is not virtual, so a type that keeps something for each group hides it.
            [](torch::optim::Optimizer& optimizer, const Group& group) {
              static_cast<Type&>(optimizer).add_param_group(group);
            }};
  }

  const std::type_info* type;
  Saver saver;
  OptionsType options;
  std::function<std::unique_ptr<torch::optim::Optimizer>(const std::vector<Group>&)> build;
  std::function<void(torch::optim::Optimizer&, const Group&)> add_group;
};

}  // namespace lockstep::internal
