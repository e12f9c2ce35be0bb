"""Building with and without CUDA."""

load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_common")

# Machine code for Ampere and Hopper, and PTX that the driver compiles for anything newer.
_ARCHITECTURES = [
    "--generate-code=arch=compute_80,code=sm_80",
    "--generate-code=arch=compute_90,code=[sm_90,compute_90]",
]

def if_cuda(present, absent = []):
    return select({Label(":cuda"): present, "//conditions:default": absent})

def _cuda_object(ctx):
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    output = ctx.actions.declare_file(ctx.label.name + ".pic.o")
    flags = ctx.actions.args()
    flags.add_all(["--compile", ctx.file.src, "--output-file", output])
    flags.add("-ccbin", ctx.attr._cc_toolchain[cc_common.CcToolchainInfo].compiler_executable)
    flags.add_all(["-std=c++20", "-O3", "-Xcompiler=-fPIC", "--Werror=all-warnings"])

    # Lets device code use std::array and std::bit_cast.
    flags.add("--expt-relaxed-constexpr")
    flags.add_all(_ARCHITECTURES + ctx.attr.copts)
    flags.add_all(context.includes, before_each = "-I")
    ctx.actions.run(
        executable = ctx.executable._nvcc,
        arguments = [flags],
        inputs = depset([ctx.file.src], transitive = [context.headers]),
        outputs = [output],
        mnemonic = "Nvcc",
        progress_message = "Compiling " + ctx.file.src.short_path,
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([output]))]

_cuda_object_rule = rule(
    implementation = _cuda_object,
    attrs = {
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "src": attr.label(allow_single_file = [".cu"], mandatory = True),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_nvcc": attr.label(
            default = "@cuda//:nvcc",
            allow_single_file = True,
            executable = True,
            cfg = "exec",
        ),
    },
)

def cuda_object(name, **kwargs):
    """One .cu file, compiled by nvcc for an `if_cuda` in a library's `srcs`."""
    _cuda_object_rule(name = name, tags = ["manual"], **kwargs)
