"""Build macros for this repository's own code."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

# Internal targets are open to the layers named in their `visibility`, and always to tests.
TESTS = ["//tests:__subpackages__", "//benchmarks:__subpackages__"]

# Tests take longer to compile than to run.
UNOPTIMISED = ["-O0", "-U_FORTIFY_SOURCE"]

def _with_precompiled_header(copts):
    """Returns the flags and the dependencies. A header serves only the flags that it was made with."""
    if native.repository_name() != "@":
        # A user's compiler may have warnings that ours has not.
        return ["-std=c++20", "-Wno-error"] + copts, []
    flags = ["-std=c++20"] + copts
    if copts not in [[], UNOPTIMISED]:
        return flags, []
    header = "//tools/build:" + ("unoptimised_header" if copts else "optimised_header")
    return (
        flags + if_precompiled(["-include-pch", "$(execpath {})".format(header)]),
        if_precompiled([header]),
    )

def if_precompiled(present):
    return select({Label(":precompiled"): present, "//conditions:default": []})

def lockstep_library(name, copts = [], implementation_deps = [], **kwargs):
    """A library whose headers are included as "lockstep/PACKAGE/FILE.h"."""
    flags, header = _with_precompiled_header(copts)
    cc_library(
        name = name,
        copts = flags,
        implementation_deps = implementation_deps + header,
        include_prefix = ("lockstep/" + native.package_name()).rstrip("/"),
        linkstatic = True,
        **kwargs
    )

def lockstep_binary(name, deps = [], copts = [], **kwargs):
    flags, header = _with_precompiled_header(copts)
    cc_binary(name = name, copts = flags, deps = deps + header, **kwargs)

def lockstep_cc_test(name, srcs = None, deps = [], copts = [], size = "medium", **kwargs):
    """A GoogleTest, or a test with its own main(). By default it is in NAME.cc."""
    flags, header = _with_precompiled_header(UNOPTIMISED + copts)
    cc_test(
        name = name,
        srcs = srcs or [name + ".cc"],
        copts = flags,
        deps = deps + header + ["@googletest//:gtest_main"],
        size = size,
        **kwargs
    )

def lockstep_device_test(name, deps = [], size = "medium", **kwargs):
    """A GoogleTest in NAME.cc, for any device. It also runs as NAME_on_stand_in, and in the GPU check."""
    lockstep_library(
        name = name + "_cases",
        testonly = True,
        srcs = [name + ".cc"],
        copts = UNOPTIMISED,
        deps = deps + ["//tests/support:device", "@googletest//:gtest_main"],
        alwayslink = True,
    )
    cc_test(name = name, deps = [name + "_cases"], size = size, tags = ["any_device"], **kwargs)
    cc_test(
        name = name + "_on_stand_in",
        deps = ["//tests/stand_in", name + "_cases"],
        env = {"LOCKSTEP_TEST_DEVICE": "cuda"},
        size = size,
        tags = ["stand_in"],
        **kwargs
    )
