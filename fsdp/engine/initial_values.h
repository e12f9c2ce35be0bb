#pragma once

#include <ATen/core/Tensor.h>
#include <memory>
#include <optional>
#include <vector>

#include "lockstep/fsdp/deferred/lineage.h"
#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

// Gives the shards the values of rank 0's module, though seldom from rank 0. A rank that has the
// same values keeps its own part of them. Deferred parameters are dealt to the ranks, each of which
// builds one at a time and sends it to its owners.
class InitialValues {
 public:
  // Collective. Takes the values out of the module, and repoints its parameters at paged storage.
  InitialValues(ModelContext& context, const std::weak_ptr<PagedModel>& model);

  // Collective. Fills the master shards, and frees the old memory on the way. It leaves out the
  // parameters that deferred_load has built, and returns whether there are any.
  bool fill_shards();
  // Collective. Fills those too, unless a load has.
  void fill_rest(const std::vector<int>& loaded);

 private:
  // Where one parameter's values come from.
  struct Origin {
    at::Tensor values;                    // Undefined if it is deferred.
    std::optional<LineageInput> lineage;  // With rank 0's random numbers.
    bool is_alike = true;                 // Any rank can stand in for rank 0.
    bool is_done = false;
  };

  void compare_with_other_ranks();
  void fill(const std::vector<int>& parameters);
  // Collective. Each of `parameters` is built by the rank at its place in `builders`.
  void build_and_send(const std::vector<int>& parameters, const std::vector<int>& builders);
  at::Tensor take_elements(int parameter);
  void store(int parameter, const at::Tensor& owned);
  void allocate(Flat& flat);

  ModelContext& context_;
  std::vector<Origin> origins_;  // By parameter.
};

}  // namespace lockstep::internal
