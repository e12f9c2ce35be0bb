// What a save must not destroy.

#include <sys/stat.h>

#include <limits>

#include "lockstep/fsdp/checkpoint/format/series.h"
#include "lockstep/offload/io/file.h"
#include "lockstep/tests/checkpoint/run.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using Keeping = ScratchTest;

TestModel small() { return make_mlp(2, 8); }

int mode_of(const fs::path& path) { return static_cast<int>(fs::status(path).permissions()); }

TEST_F(Keeping, UsersFilesEditsAndPermissions) {
  once_on_ranks(1, [&](const World& world) {
    TrainingRun run(world, small);
    run.checkpointer.add_file("config.json", "{}");
    const fs::path first = folder_ / "step-1";
    run.checkpointer.save(first);
    write_bytes(first / "README.md", "mine");
    write_bytes(first / "eval/scores", "1");
    write_bytes(first / "config.json", "[]");
    chmod(first.c_str(), 0700);
    chmod((first / "model.safetensors").c_str(), 0600);

    run.checkpointer.save(first, SaveOptions().replace(true));
    run.checkpointer.load(first);
    EXPECT_EQ(read_bytes(first / "README.md"), "mine");
    EXPECT_EQ(read_bytes(first / "config.json.kept"), "[]");
    EXPECT_EQ(mode_of(first), 0700);
    EXPECT_EQ(mode_of(first / "model.safetensors"), 0600);

    fs::create_directory_symlink("step-2", folder_ / "step-0");
    run.checkpointer.save(folder_ / "step-2");
    run.checkpointer.save(folder_ / "step-3", SaveOptions().keep_last(1));
    EXPECT_THAT(names_in(folder_), ElementsAre("step-0", "step-1", "step-3"));
    EXPECT_THAT(names_in(first), ElementsAre("README.md", "config.json.kept", "eval"));
    EXPECT_EQ(read_bytes(first / "eval/scores"), "1");
  });
}

TEST_F(Keeping, UsersFilesWhenAReplacementFails) {
  once_on_ranks(1, [&](const World& world) {
    TrainingRun run(world, small);
    const fs::path saved = folder_ / "saved";
    run.checkpointer.save(saved);
    write_bytes(saved / "README.md", "mine");
    internal::set_io_fault([&](internal::IoCall call, const fs::path& path, std::size_t&) {
      return call == internal::IoCall::kRename && path == saved ? EIO : 0;
    });
    EXPECT_THAT([&] { run.checkpointer.save(saved, SaveOptions().replace(true)); },
                throws("cannot replace"));
    EXPECT_EQ(read_bytes(saved / "README.md"), "mine");
    EXPECT_THAT(names_in(folder_), ElementsAre("saved"));
  });
}

TEST_F(Keeping, AnotherJobsDraft) {
  once_on_ranks(1, [&](const World& world) {
    TrainingRun run(world, small);
    {
      const internal::File theirs = internal::start_draft(folder_ / "step-1", /*replace=*/false);
      EXPECT_THAT([&] { run.checkpointer.save(folder_ / "step-1"); }, throws("under way"));
      run.checkpointer.save(folder_ / "step-2", SaveOptions().keep_last(1));
      EXPECT_THAT(names_in(folder_), ElementsAre(".step-1.lockstep-draft", "step-2"));
    }
    run.checkpointer.save(folder_ / "step-3", SaveOptions().keep_last(1));
    EXPECT_THAT(names_in(folder_), ElementsAre("step-3"));
  });
}

TEST_F(Keeping, FiniteWeights) {
  once_on_ranks(2, [&](const World& world) {
    TrainingRun run(world, small);
    const auto save_as_archive = [&](const char* name) {
      save_archive(*run.twins.model.module, run.twins.sharded, folder_ / name);
    };
    run.checkpointer.save(folder_ / "step-1");
    save_as_archive("good.pt");
    run.twins.model.parameter("1.bias").detach()[-1].fill_(
        std::numeric_limits<double>::quiet_NaN());

    EXPECT_THAT([&] { run.checkpointer.save(folder_ / "step-1", SaveOptions().replace(true)); },
                throws("not finite"));
    EXPECT_THAT([&] { save_as_archive("good.pt"); }, throws("'1.bias' is not finite"));
    for (const char* name : {"step-2", "step-3"}) {
      run.checkpointer.save(folder_ / name, SaveOptions().keep_last(1));
      save_as_archive("bad.pt");
    }
    EXPECT_THAT(names_in(folder_), ElementsAre("bad.pt", "good.pt", "step-1", "step-3"));
    EXPECT_EQ(run.checkpointer.load_newest(folder_), folder_ / "step-1");
    run.expect_reference();
  });
}

TEST_F(Keeping, AnArchivesModeAndLink) {
  once_on_ranks(1, [&](const World& world) {
    const Twins twins = make_twins(world, small);
    write_bytes(folder_ / "private.pt", "old");
    chmod((folder_ / "private.pt").c_str(), 0600);
    fs::create_symlink("private.pt", folder_ / "latest.pt");
    for (const char* name : {"private.pt", "latest.pt"}) {
      save_archive(*twins.model.module, twins.sharded, folder_ / name);
      EXPECT_EQ(mode_of(folder_ / "private.pt"), 0600);
    }
    EXPECT_TRUE(fs::is_symlink(folder_ / "latest.pt"));
    load_weights(twins.sharded, folder_ / "latest.pt");
  });
}

}  // namespace
}  // namespace lockstep::testing
