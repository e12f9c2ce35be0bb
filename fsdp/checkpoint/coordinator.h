#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/fsdp/checkpoint/checkpointer.h"
#include "lockstep/fsdp/checkpoint/saving/draft.h"
#include "lockstep/fsdp/checkpoint/sections/section.h"
#include "lockstep/fsdp/engine/model_state.h"

namespace lockstep::internal {

// What is behind a Checkpointer. Saving and waiting are meetings, which joined ranks attend.
class Coordinator final : public Participant {
 public:
  // Collective.
  Coordinator(World world, CallSite site);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator() override;

  Runtime& runtime() const;
  void add(const std::string& name, Section section);
  void add_model(const std::string& name, const std::shared_ptr<ModelState>& model);
  void add_file(const std::string& path, std::string contents);

  void save(const std::filesystem::path& folder, const SaveOptions& options, CallSite site);
  void wait(CallSite site);
  void load(const std::filesystem::path& folder, const LoadOptions& options, CallSite site);
  // Collective. Rank 0's view of the checkpoints in a folder, newest first.
  std::vector<std::string> list(const std::filesystem::path& parent, CallSite site);

  void attend(const Meeting& meeting, const Attendance& attendance) override;

 private:
  enum Kind : std::uint8_t { kSave, kWait };

  void meet(const Meeting& meeting, CallSite site);
  void perform(const Meeting& meeting, const RankSet& active);
  void start_save(const std::filesystem::path& folder, const SaveOptions& options,
                  const RankSet& active);
  Contents collect(const SaveOptions& options, const RankSet& active);
  void finish_save();
  void restore(const std::filesystem::path& folder, const LoadOptions& options);

  World world_;
  ParticipantId id_ = 0;
  std::map<std::string, Section> sections_;
  std::map<std::string, std::string> files_;
  std::vector<std::shared_ptr<ModelState>> models_;
  std::unique_ptr<Draft> draft_;
};

}  // namespace lockstep::internal
