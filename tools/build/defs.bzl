"""Build macros for this repository's own code."""

# Internal targets are open to the layers named in their `visibility`, and always to tests.
TESTS = ["//tests:__subpackages__", "//benchmarks:__subpackages__"]

# Tests take longer to compile than to run.
UNOPTIMISED = ["-O0", "-U_FORTIFY_SOURCE"]

def lockstep_library(name, copts = [], **kwargs):
    """A library whose headers are included as "lockstep/PACKAGE/FILE.h"."""
    native.cc_library(
        name = name,
        # A user's compiler may have warnings that ours has not.
        copts = ["-std=c++20"] + ([] if native.repository_name() == "@" else ["-Wno-error"]) + copts,
        include_prefix = ("lockstep/" + native.package_name()).rstrip("/"),
        **kwargs
    )

def lockstep_cc_test(name, deps = [], copts = [], size = "medium", **kwargs):
    """A GoogleTest in NAME.cc."""
    native.cc_test(
        name = name,
        srcs = [name + ".cc"],
        copts = UNOPTIMISED + copts,
        deps = deps + ["@googletest//:gtest_main"],
        size = size,
        **kwargs
    )
