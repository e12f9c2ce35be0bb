#include "lockstep/fsdp/optim/adamw.h"

#include <memory>

#include "lockstep/fsdp/optim/adamw_rule.h"

namespace lockstep {

AdamW::AdamW(const ShardedModel& model, const torch::optim::AdamWOptions& options, CallSite site)
    : AdamW(model, ParamGroups{model.parameters()}, options, site) {}

AdamW::AdamW(const ShardedModel& model, const ParamGroups& groups,
             const torch::optim::AdamWOptions& defaults, CallSite site)
    : Optimizer(model, groups, std::make_unique<torch::optim::AdamWOptions>(defaults),
                internal::OptionsType::of<torch::optim::AdamWOptions>(), internal::make_adamw_rule,
                site) {}

}  // namespace lockstep
