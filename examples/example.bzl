"""A single-file program that checks its own result."""

def example(name, ranks):
    """Builds NAME.cc, and runs it on several ranks as NAME_test."""
    native.cc_binary(
        name = name,
        srcs = [name + ".cc"],
        deps = ["//:lockstep", "@libtorch"],
    )
    launcher = "//tools/cli:lockstep"
    native.sh_test(
        name = name + "_test",
        srcs = ["//examples:run_on_ranks.sh"],
        args = ["$(rootpath {})".format(launcher), str(ranks), "$(rootpath {})".format(name)],
        data = [name, launcher],
    )
