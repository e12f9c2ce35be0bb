"""Runs clang-tidy as one cached action per source file. Headers are checked where they are used."""

load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_common")
load("//tools/build:precompiled.bzl", "header_flags")

_ACTION_ATTRIBUTES = {
    "_action": attr.label(
        default = ":clang_tidy_action",
        allow_single_file = True,
        executable = True,
        cfg = "exec",
    ),
    "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    "_environment": attr.label(default = ":environment"),
}

def _compiler(ctx):
    return ctx.attr._cc_toolchain[cc_common.CcToolchainInfo].compiler_executable

def _tidy_header(ctx):
    if not ctx.attr.headers:
        return []
    output = ctx.actions.declare_file(ctx.label.name + ".pch")
    ctx.actions.run(
        executable = ctx.executable._action,
        arguments = ["precompile", _compiler(ctx)] + header_flags(_compiler(ctx), ctx.attr.headers, output),
        inputs = ctx.files._environment,
        outputs = [output],
        mnemonic = "ClangTidy",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([output]))]

tidy_header = rule(
    implementation = _tidy_header,
    attrs = _ACTION_ATTRIBUTES | {"headers": attr.string_list()},
    doc = "A precompiled header for clang-tidy, or nothing if there are no `headers`.",
)

def _compiler_flags(ctx, context):
    flags = ctx.actions.args()
    flags.add_all([flag for flag in ctx.rule.attr.copts if flag.startswith("-D")])
    flags.add_all(context.defines, format_each = "-D%s")
    flags.add_all(ctx.rule.attr.local_defines, format_each = "-D%s")
    flags.add_all(context.includes, before_each = "-I")
    flags.add_all(context.quote_includes, before_each = "-iquote")
    flags.add_all(context.system_includes, before_each = "-isystem")
    return flags

def _clang_tidy(target, ctx):
    if ctx.rule.kind not in ["cc_binary", "cc_library", "cc_test"]:
        return []
    libraries = [target] + getattr(ctx.rule.attr, "implementation_deps", [])
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [library[CcInfo].compilation_context for library in libraries],
    )
    flags = _compiler_flags(ctx, context)
    headers = ctx.files._tensor_header + ctx.files._module_header
    settings = [ctx.file._config.path] + ([header.path for header in headers] or ["", ""])

    stamps = []
    for source in ctx.rule.files.srcs:
        if source.extension != "cc" or not source.is_source:
            continue
        stamp = ctx.actions.declare_file("_tidy/{}/{}.ok".format(ctx.label.name, source.short_path))
        ctx.actions.run(
            executable = ctx.executable._action,
            arguments = ["check", _compiler(ctx), stamp.path] + settings + [source.path, flags],
            inputs = depset(
                [source, ctx.file._config] + ctx.files._environment + headers,
                transitive = [context.headers],
            ),
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "Tidying " + source.short_path,
            use_default_shell_env = True,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy,
    attrs = _ACTION_ATTRIBUTES | {
        "_config": attr.label(default = ":clang_tidy.yaml", allow_single_file = True),
        "_module_header": attr.label(default = ":module_header"),
        "_tensor_header": attr.label(default = ":tensor_header"),
    },
)
