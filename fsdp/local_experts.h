// What the user's function of an Experts layer is given.
#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace lockstep {

/// The same weight of every expert, stacked along the first dimension.
struct ExpertWeight {
  std::string name;
  at::Tensor values;
  /// If not empty, files hold each expert's slice apart, as "3.w1.weight" for expert 3 and the name
  /// "w1.weight". With several names, it is divided evenly along its own first dimension. Files
  /// with the whole stack load too.
  std::vector<std::string> stored_as{};
};

/// The experts that this rank computes, for rows that are sorted by expert. No call is collective.
class LocalExperts {
 public:
  /// `counts` has the rows of each of the weights' experts.
  LocalExperts(std::vector<ExpertWeight> weights, std::vector<std::int64_t> counts);

  /// Multiplies each row by its expert's matrix, as torch::linear would, in one grouped product.
  /// The weight is [experts, outputs, inputs].
  at::Tensor linear(const at::Tensor& rows, const std::string& weight) const;
  /// For each row, its expert's slice of a weight such as a bias.
  at::Tensor by_row(const std::string& weight) const;

 private:
  const at::Tensor& find(const std::string& weight) const;

  std::vector<ExpertWeight> weights_;
  std::vector<std::int64_t> counts_;
  at::Tensor ends_;
};

/// From [rows, width] to [rows, any width], where there may be no rows. It runs on the rank that
/// has the experts, which may have joined. So each row's result must depend on that row and the
/// experts' weights alone: no other parameters, random numbers or collective calls.
using ExpertFunction = std::function<at::Tensor(const at::Tensor&, const LocalExperts&)>;

}  // namespace lockstep
