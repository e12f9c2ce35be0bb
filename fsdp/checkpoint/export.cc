#include "lockstep/fsdp/checkpoint/export.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/fsdp/checkpoint/saving/saver.h"
#include "lockstep/fsdp/checkpoint/sections/adapters.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;

Contents begin(ModelState& model, const fs::path& folder, absl::FunctionRef<void()> check) {
  Runtime& runtime = model.context.runtime;
  all_or_none(runtime, [&] {
    model.context.require_values();
    model.module.require_same_tensors();
    check();
    if (std::error_code error;
        runtime.rank() == 0 && fs::exists(folder, error) && !fs::is_empty(folder, error)) {
      throw Error(absl::StrCat("cannot save to '", folder.string(), "': it exists already"));
    }
  });
  return {.is_source = runtime.rank() == 0, .has_training_state = false};
}

void write(Runtime& runtime, const fs::path& folder, Contents contents) {
  Draft draft(runtime, folder, {}, Draft::Kind::kExport);
  absl::Cleanup on_failure = [&] { draft.abandon(); };
  write_contents(runtime, std::move(contents), /*source=*/0, draft);
  std::move(on_failure).Cancel();
  draft.close();
  draft.finish(runtime);
}

}  // namespace

void write_export(ModelState& model, const fs::path& folder, const ExportOptions& options) {
  Runtime& runtime = model.context.runtime;
  Contents contents = begin(model, folder, [&] {
    if (!c10::isFloatingType(options.dtype()) || c10::elementSize(options.dtype()) < 2) {
      throw Error(c10::str("weights cannot be exported in ", options.dtype()));
    }
    for (const auto& [name, bytes] : options.files()) check_file_name(name);
  });
  contents.files = options.files();
  const Layout& layout = model.context.layout;
  for (const int index : all_indices(layout.parameter_count())) {
    contents.sharded.push_back({layout.parameters[index].name, /*is_weight=*/true, &model.context,
                                index, layout.shard_of(index)});
  }
  merge_adapters(model.context, contents);
  for (ShardedEntry& entry : contents.sharded) {
    if (c10::isFloatingType(entry.owned.dtype())) entry.stored_dtype = options.dtype();
  }
  for (const auto& [chosen, own, is_changed] : model.local_tensors.choose(0))
    contents.shared.push_back({chosen.name, chosen.tensor, /*is_weight=*/true});
  write(runtime, folder, std::move(contents));
}

void write_adapter(ModelState& model, const fs::path& folder) {
  Contents contents = begin(model, folder, [&] {
    if (!model.context.settings.lora)
      throw Error("save_adapter needs a model that was sharded with ShardOptions::lora");
  });
  move_to_adapter_files(model.context, "", contents);
  write(model.context.runtime, folder, std::move(contents));
}

}  // namespace lockstep::internal
