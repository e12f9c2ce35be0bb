workspace(name = "lockstep")

load("//:deps.bzl", "lockstep_libtorch")
load("//third_party:repositories.bzl", "lockstep_repositories")

# Bazel's built-in C++ toolchain loads rules_cc, which it would otherwise download.
local_repository(
    name = "rules_cc",
    path = "third_party/offline/rules_cc",
)

lockstep_libtorch()

lockstep_repositories()
