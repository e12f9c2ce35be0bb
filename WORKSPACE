workspace(name = "lockstep")

load("//:deps.bzl", "lockstep_libtorch")
load("//third_party:repositories.bzl", "lockstep_repositories")

# Bazel would otherwise download it.
local_repository(
    name = "rules_cc",
    path = "third_party/offline/rules_cc",
)

lockstep_libtorch()

lockstep_repositories()
