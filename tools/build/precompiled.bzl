"""Precompiled headers, for this repository's default build. They hold none of its own code.

Parsing libtorch's headers and instantiating their templates would take most of each file's time.
"""

load("@bazel_tools//tools/build_defs/cc:action_names.bzl", "ACTION_NAMES")
load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_common")

TENSOR_HEADERS = [
    "algorithm",
    "chrono",
    "condition_variable",
    "deque",
    "filesystem",
    "fstream",
    "functional",
    "future",
    "iostream",
    "map",
    "random",
    "set",
    "span",
    "thread",
    "absl/strings/str_cat.h",
    "absl/strings/str_format.h",
    "absl/strings/str_join.h",
    "ATen/core/Tensor.h",
]

# Not all of torch/nn.h: the virtual functions of its modules would be instantiated in every file.
MODULE_HEADERS = TENSOR_HEADERS + [
    "torch/nn/module.h",
    "torch/optim.h",
    "torch/data.h",
    "torch/utils.h",
]

TEST_HEADERS = MODULE_HEADERS + ["gmock/gmock.h"]

def header_flags(compiler, headers, output):
    """Clang's arguments for precompiling `headers` from the environment that holds `compiler`.

    The paths are absolute, since the result records them and is used in other sandboxes.
    """
    include = compiler.rpartition("/bin/")[0] + "/include"
    flags = ["-isystem", include, "-isystem", include + "/torch/csrc/api/include"]
    flags += ["-Xclang", "-fno-pch-timestamp", "-fpch-instantiate-templates"]
    for header in headers:
        flags += ["-include", header]
    return flags + ["-c", "-x", "c++-header", include + "/absl/base/config.h", "-o", output.path]

def _precompiled_header(ctx):
    toolchain = ctx.attr._cc_toolchain[cc_common.CcToolchainInfo]
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    flags = cc_common.get_memory_inefficient_command_line(
        feature_configuration = features,
        action_name = ACTION_NAMES.cpp_compile,
        variables = cc_common.create_compile_variables(
            cc_toolchain = toolchain,
            feature_configuration = features,
            user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + ctx.attr.copts,
            use_pic = True,
        ),
    )
    output = ctx.actions.declare_file(ctx.label.name + ".pch")
    ctx.actions.run(
        executable = toolchain.compiler_executable,
        arguments = flags + header_flags(toolchain.compiler_executable, ctx.attr.headers, output),
        outputs = [output],
        mnemonic = "Precompile",
        use_default_shell_env = True,
    )
    return [
        DefaultInfo(files = depset([output])),
        CcInfo(compilation_context = cc_common.create_compilation_context(headers = depset([output]))),
    ]

precompiled_header = rule(
    implementation = _precompiled_header,
    attrs = {
        "copts": attr.string_list(),
        "headers": attr.string_list(),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
    fragments = ["cpp"],
)
