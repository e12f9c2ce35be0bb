// People put files into a checkpoint, such as a model card, and edit those that are there. Lockstep
// deletes only what it wrote.
#pragma once

#include <filesystem>

namespace lockstep::internal {

// Moves each such file of `checkpoint` to the same place in `heir`, which is made if need be. Where
// `heir` has another file of that name, the user's gets ".kept" added.
void move_users_files(const std::filesystem::path& checkpoint, const std::filesystem::path& heir);

// Gives each file below `to` the permissions of its namesake below `from`.
void copy_permissions(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace lockstep::internal
