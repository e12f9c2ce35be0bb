"""A single-file program that checks its own result."""

load("//tools/build:defs.bzl", "UNOPTIMISED", "lockstep_binary")

def example(name, ranks, deps = []):
    """Builds NAME.cc, and runs it on several ranks as NAME_test."""
    lockstep_binary(
        name = name,
        srcs = [name + ".cc"],
        copts = UNOPTIMISED,
        deps = deps + ["//:lockstep", "@libtorch"],
    )
    launcher = "//tools/cli:lockstep"
    native.sh_test(
        name = name + "_test",
        srcs = ["//examples:run_on_ranks.sh"],
        args = ["$(rootpath {})".format(launcher), str(ranks), "$(rootpath {})".format(name)],
        data = [name, launcher],
    )
