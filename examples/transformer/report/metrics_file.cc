#include "lockstep/examples/transformer/report/metrics_file.h"

#include <cerrno>
#include <cstring>
#include <utility>

#include "lockstep/tools/transformer/fail.h"
#include "nlohmann/json.hpp"

namespace transformer {

MetricsFile::MetricsFile(std::string path) : path_(std::move(path)), stream_(path_, std::ios::app) {
  check_stream();
}

void MetricsFile::write_step(const StepReport& report) {
  nlohmann::ordered_json line = {
      {"step", report.step},
      {"loss", report.loss},
      {"tokens", report.tokens},
      {"active_ranks", report.active_ranks},
      {"lr", report.lr},
      {"grad_norm", report.grad_norm},
      {"step_s", report.seconds},
      {"exposed_s", report.exposed_seconds},
      {"peak_memory_bytes", report.peak_memory_bytes},
  };
  if (report.replica_traffic_bytes > 0)
    line["replica_traffic_bytes"] = report.replica_traffic_bytes;
  if (report.utilisation) line["mfu"] = *report.utilisation;
  if (report.routers) {
    line["router_loss"] = report.routers->loss;
    line["expert_imbalance"] = report.routers->imbalance;
    line["expert_load"] = report.routers->load;
  }
  write_line(line.dump());
}

void MetricsFile::write_evaluation(std::int64_t step, double val_loss) {
  const nlohmann::ordered_json line = {{"step", step}, {"val_loss", val_loss}};
  write_line(line.dump());
}

void MetricsFile::write_line(const std::string& line) {
  stream_ << line << '\n' << std::flush;
  check_stream();
}

void MetricsFile::check_stream() const {
  if (!stream_) fail("cannot write metrics file '", path_, "': ", std::strerror(errno));
}

}  // namespace transformer
