// An optimizer's options as plain numbers, so that ranks can compare them and a joined rank can
// adopt them.
#pragma once

#include <torch/optim/optimizer.h>

#include <span>
#include <string>
#include <vector>

namespace lockstep::internal {

// The first is the learning rate. Of an options type that is not libtorch's, it is the only one.
std::vector<double> read_hyperparameters(torch::optim::OptimizerOptions& options);
std::vector<std::string> hyperparameter_names(torch::optim::OptimizerOptions& options);
void write_hyperparameters(torch::optim::OptimizerOptions& options, std::span<const double> values);
// "lr=0.1 momentum=0.9", leaving out zeros.
std::string describe_hyperparameters(torch::optim::OptimizerOptions& options);

// "AdamW", "SGD" and so on, or "custom". Checkpoints store it.
std::string optimizer_kind(const torch::optim::OptimizerOptions& options);

// Throws if these are the options of an optimizer that searches along a line.
void refuse_line_search(const torch::optim::OptimizerOptions& options);

}  // namespace lockstep::internal
