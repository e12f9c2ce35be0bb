#include "lockstep/tools/cli/plan/time_model.h"

#include <algorithm>

#include "lockstep/tools/cli/plan/holding.h"
#include "lockstep/tools/cli/plan/links.h"

namespace lockstep::internal::cli {
namespace {

constexpr double kFloat = 4;

// What a kind of device makes of its peak.
struct Efficiency {
  double products;
  double fp8_products;  // Over the peak in bf16, casts included.
  double attention;
  // How often other operators read or write each saved element, in forward and backward together.
  double activation_passes;
  double seconds_per_block;  // The least that a forward's operators take to launch.
};
// docs/plan.md says what these were fitted to.
constexpr Efficiency kGpu{0.70, 1.1, 0.45, 10, 300e-6};
constexpr Efficiency kCpu{1, 0.1, 0.6, 10, 0};

// A GPU multiplies fp32 without its tensor cores.
constexpr double kGpuFp32Share = 1.0 / 15;
// The norm and AdamW, for each element.
constexpr double kOptimizerBytes = 32;
// For a rank, or for a node's disk.
constexpr double kBusBandwidth = 25e9;
constexpr double kHostBandwidth = 25e9;
constexpr double kDiskBandwidth = 3e9;

// For one micro-batch.
struct Pass {
  double forward = 0;
  double backward = 0;

  double both() const { return forward + backward; }
};

double exposed(const Traffic& traffic, double compute) {
  return std::max(traffic.core, traffic.wire - compute);
}

class StageTimer {
 public:
  StageTimer(const ModelSize& model, const Hardware& hardware, const Recipe& recipe,
             const StageLoad& stage)
      : model_(model),
        hardware_(hardware),
        recipe_(recipe),
        stage_(stage),
        held_(model, recipe, stage),
        efficiency_(hardware.on_gpu ? kGpu : kCpu),
        bytes_(recipe.work.element_bytes()),
        flops_(hardware.flops * (hardware.on_gpu && bytes_ == kFloat ? kGpuFp32Share : 1)) {}

  StepTime step() const {
    const auto count = static_cast<double>(recipe_.accumulate());
    const Pass each = block();
    const double blocks = count * stage_.blocks;
    StepTime time{.compute = (blocks * each.both()) + (count * head()),
                  .recomputation = recipe_.recompute ? blocks * each.forward : 0,
                  .teams = blocks * team_traffic(each),
                  .experts = blocks * expert_traffic()};
    if (recipe_.stages > 1) {
      const Traffic message =
          ring_traffic(hardware_, {recipe_.stages, recipe_.ranks / recipe_.stages},
                       layer_input_bytes() / recipe_.tensor) *
          recipe_.legs_per_stage();
      const double micro_batch = time.total() / count;
      time.pipeline = (bubble_of(recipe_) * (micro_batch + (2 * message.wire))) +
                      (count * exposed(message * 2, 2 * micro_batch));
    }
    time.sharding = sharding_traffic(each);
    const double update = kOptimizerBytes * held_.owned_trained;
    const bool is_on_host = hardware_.on_gpu && recipe_.offload != Offload::kNone;
    time.optimizer = update / (is_on_host ? kHostBandwidth : hardware_.memory_bandwidth);
    time.offloading = offload_traffic(time.compute);
    return time;
  }

 private:
  double layer_input_bytes() const { return recipe_.tokens() * model_.width * bytes_; }
  double backward_products() const { return model_.is_frozen ? 1 : 2; }

  // With few tokens, the time goes on reading the weights.
  double product(double used, double read, double efficiency) const {
    return (2 * recipe_.tokens() * used / (flops_ * efficiency)) +
           (read * bytes_ / hardware_.memory_bandwidth);
  }

  double attention_forward() const {
    const auto length = static_cast<double>(recipe_.work.seq_len);
    const double window = std::min(model_.window, length);
    const double attended = ((1 - model_.sliding_share) * length / 2) +
                            (model_.sliding_share * window * (1 - (window / length / 2)));
    return 4 * recipe_.tokens() * attended * model_.queries / recipe_.tensor /
           (flops_ * efficiency_.attention);
  }

  Pass block() const {
    const double dense = model_.block / recipe_.tensor;
    const bool in_fp8 = recipe_.work.precision == Precision::kFp8;
    double products =
        product(dense, dense, in_fp8 ? efficiency_.fp8_products : efficiency_.products);
    if (model_.expert_count > 0) {
      // Unless they are spread, teammates repeat each other's work.
      const double share = model_.chosen_experts / static_cast<double>(model_.expert_count) /
                           (recipe_.expert_ranks > 1 ? recipe_.tensor : 1);
      products += product(share * model_.experts, model_.experts / recipe_.expert_ranks,
                          efficiency_.products);
    }
    const double others = efficiency_.activation_passes * recipe_.tokens() * bytes_ *
                          (model_.saved_inputs + model_.saved_within) / recipe_.tensor /
                          hardware_.memory_bandwidth;
    const double attention = attention_forward();
    return {std::max(products + attention + (others / 3), efficiency_.seconds_per_block),
            std::max((backward_products() * products) + (2.5 * attention) + (2 * others / 3),
                     2 * efficiency_.seconds_per_block)};
  }

  double head() const {
    if (!stage_.has_head) return 0;
    const double weights = model_.head() / recipe_.tensor;
    // Over a cut vocabulary, the logits are computed twice.
    const double products = 1 + backward_products() + (recipe_.tensor > 1 ? 1 : 0);
    const double logits = recipe_.tokens() * model_.vocabulary / recipe_.tensor * bytes_;
    return (products * product(weights, weights, efficiency_.products)) +
           (4 * logits / hardware_.memory_bandwidth);
  }

  double team_traffic(const Pass& each) const {
    const double forwards = recipe_.recompute ? 2 : 1;
    // Four each way. Two of backward's overlap the weights' gradients.
    const Traffic cut = gather_traffic(hardware_, {recipe_.tensor, 1}, layer_input_bytes());
    const Traffic keys =
        ring_traffic(hardware_, {recipe_.context, recipe_.tensor},
                     2 * recipe_.tokens() * model_.keys / recipe_.tensor * bytes_) *
        (recipe_.context - 1);
    return exposed(cut * ((4 * forwards) + 2), 0) + exposed(cut * 2, each.backward / 2) +
           (forwards * exposed(keys, attention_forward())) +
           exposed(keys * 2, 2.5 * attention_forward());
  }

  double expert_traffic() const {
    const Traffic rows =
        all_to_all_traffic(hardware_, {recipe_.expert_ranks, 1},
                           model_.chosen_experts * layer_input_bytes() / recipe_.tensor);
    return exposed(rows * (recipe_.recompute ? 6 : 4), 0);
  }

  // Of `dense` elements and `experts`, for each byte of an element.
  Traffic over_shards(double dense, double experts) const {
    const int sharing = recipe_.shards() * recipe_.tensor;
    if (recipe_.expert_ranks == 1)
      return gather_traffic(hardware_, {recipe_.shards(), recipe_.tensor}, dense + experts);
    return gather_traffic(hardware_, {recipe_.shards(), recipe_.tensor}, dense) +
           gather_traffic(hardware_, {sharing / recipe_.expert_ranks, recipe_.expert_ranks},
                          experts);
  }

  Traffic gather(double elements, double experts, double bytes) const {
    if (reads_in_place(model_, hardware_, recipe_)) return {};
    return over_shards(bytes * (elements - experts), bytes_ * experts);
  }

  Traffic reduce(double elements, double experts) const {
    if (elements == 0) return {};
    const RankGroup copies{recipe_.copies(), recipe_.shards() * recipe_.tensor};
    Traffic traffic = over_shards(kFloat * (elements - experts), kFloat * experts) +
                      (gather_traffic(hardware_, copies, kFloat * elements / recipe_.shards()) * 2);
    traffic.core += 2 * kFloat * elements / recipe_.shards() / hardware_.memory_bandwidth;
    return traffic;
  }

  double sharding_traffic(const Pass& each) const {
    const auto count = static_cast<double>(recipe_.accumulate());
    const double experts = model_.experts / recipe_.expert_ranks;
    const Traffic gathered =
        gather(held_.block, experts, recipe_.work.precision == Precision::kFp8 ? 1 : bytes_);
    const Traffic reduced = reduce(held_.trained_block, model_.is_frozen ? 0 : experts);
    // The first gather and the last reduce have nothing to hide behind.
    const double first = exposed(gather(held_.root, 0, bytes_) + gathered, 0);
    const double last = exposed(reduce(held_.trained_root, 0) + reduced, 0);
    const double rest = std::max(0.0, stage_.blocks - 1);
    const double forward = first + (rest * exposed(gathered, each.forward));
    const double gathers = recipe_.gathers_once() ? forward : count * forward;
    if (recipe_.reduces_once()) {
      const double adding = 3 * kFloat * held_.trained / hardware_.memory_bandwidth;
      return gathers + (count * adding) + last + (rest * exposed(reduced, 0));
    }
    const Traffic backward = recipe_.gathers_once() ? reduced : reduced + gathered;
    const double hiding = each.backward + (recipe_.recompute ? each.forward : 0);
    return gathers + (count * (last + (rest * exposed(backward, hiding))));
  }

  double offload_traffic(double compute) const {
    if (recipe_.offload == Offload::kNone) return 0;
    const auto count = static_cast<double>(recipe_.accumulate());
    const double paged = ((recipe_.gathers_once() ? 1 : 2 * count) * bytes_ * held_.owned) +
                         ((recipe_.reduces_once() ? 1 : count) * kFloat * held_.owned_trained);
    if (recipe_.offload == Offload::kCpu) return exposed({paged / kBusBandwidth}, compute);
    const double disk = kDiskBandwidth / hardware_.ranks_per_node;
    return exposed({paged / disk}, compute) + (kOptimizerBytes * held_.owned_trained / disk);
  }

  const ModelSize& model_;
  const Hardware& hardware_;
  const Recipe& recipe_;
  const StageLoad& stage_;
  Holding held_;
  Efficiency efficiency_;
  double bytes_;  // Of an element.
  double flops_;
};

}  // namespace

StepTime predict_time(const ModelSize& model, const Hardware& hardware, const Recipe& recipe) {
  StepTime longest;
  for (const StageLoad& stage : stage_loads(model, recipe)) {
    const StepTime time = StageTimer(model, hardware, recipe, stage).step();
    if (time.total() > longest.total()) longest = time;
  }
  return longest;
}

}  // namespace lockstep::internal::cli
