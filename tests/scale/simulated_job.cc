#include "lockstep/tests/scale/simulated_job.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "lockstep/tests/scale/simulated_world.h"

namespace lockstep::testing {
namespace {

using internal::Attendance;
using internal::Meeting;
using internal::Request;

enum Action : std::uint8_t { kGather, kReduce };
enum Call : std::uint8_t { kClip, kStep };

// Of all ranks.
struct StepRecord {
  double end = 0;
  double longest_compute = 0;
  std::int64_t rounds_so_far = 0;
};

class Model final : public internal::Participant {
 public:
  Model(const SimulatedRank& self, std::vector<StepRecord>& records)
      : self_(self), records_(records), id_(self.sequencer.add_borrowed(*this)) {}

  void serve(const Request& request) override {
    launched_ = c10::get_hash(launched_, request.action, request.subject);
  }

  void attend(const Meeting& meeting, const Attendance& attendance) override {
    launched_ = c10::get_hash(launched_, meeting.description);
    // As the engine does, since a joined rank brings no tally.
    if (!attendance.is_tally_complete) self_.channel.sum({1}, "the tally");
    if (meeting.kind != kStep) return;
    StepRecord& record = records_.at(step_++);
    record.end = std::max(record.end, self_.clock);
    record.rounds_so_far = self_.channel.folds();
  }

  void step(std::uint32_t units, double seconds) {
    records_.at(step_).longest_compute = std::max(records_[step_].longest_compute, seconds);
    for (std::uint32_t unit = 0; unit < units; ++unit) {
      request({.phase = 0, .position = unit, .action = kGather, .subject = unit});
      self_.clock += seconds / 3 / units;
    }
    for (std::uint32_t position = 0; position < units; ++position) {
      const std::uint32_t unit = units - 1 - position;
      request({.phase = 1, .position = position, .action = kGather, .subject = unit});
      self_.clock += 2 * seconds / 3 / units;
      request({.phase = 1, .position = position, .action = kReduce, .subject = unit});
    }
    meet(Meeting::of(id_, kClip, "clip"));
    meet(Meeting::of(id_, kStep, "step"));
  }

  std::size_t launched() const { return launched_; }

 private:
  void request(Request request) {
    request.owner = id_;
    self_.sequencer.request(request, [&] { serve(request); });
  }

  void meet(const Meeting& meeting) {
    self_.sequencer.meet(meeting, internal::kUnknownSite,
                         [&](const Attendance& attendance) { attend(meeting, attendance); });
  }

  const SimulatedRank& self_;
  std::vector<StepRecord>& records_;
  internal::ParticipantId id_;
  std::size_t step_ = 0;
  std::size_t launched_ = 0;  // A hash of them, in order.
};

}  // namespace

std::vector<SimulatedStep> run_simulated(const SimulatedJob& job) {
  int longest = 0;
  for (int rank = 0; rank < job.ranks; ++rank) longest = std::max(longest, job.steps(rank));
  std::vector<StepRecord> records(longest);
  std::vector<std::size_t> launched(job.ranks);
  simulate_world(job.ranks, job.hop_seconds, [&](const SimulatedRank& self) {
    Model model(self, records);
    self.sequencer.begin_join({});
    for (int step = 0; step < job.steps(self.rank); ++step)
      model.step(job.units, job.compute_seconds(self.rank, step));
    self.sequencer.finish_join(internal::kUnknownSite);
    launched[self.rank] = model.launched();
  });
  if (std::ranges::count(launched, launched.front()) != job.ranks)
    throw std::runtime_error("ranks launched different collectives");

  std::vector<SimulatedStep> steps;
  StepRecord before;
  for (const StepRecord& record : records) {
    steps.push_back({record.rounds_so_far - before.rounds_so_far,
                     record.end - before.end - record.longest_compute});
    before = record;
  }
  return steps;
}

}  // namespace lockstep::testing
