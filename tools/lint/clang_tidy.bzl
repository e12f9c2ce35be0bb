"""Runs clang-tidy as one cached action per source file. Headers are checked where they are used."""

def _compiler_flags(ctx, context):
    flags = ctx.actions.args()
    flags.add("-std=c++20")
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
    compiler = ctx.attr._cc_toolchain[cc_common.CcToolchainInfo].compiler_executable

    stamps = []
    for source in ctx.rule.files.srcs:
        if source.extension != "cc" or not source.is_source:
            continue
        stamp = ctx.actions.declare_file("_tidy/{}/{}.ok".format(ctx.label.name, source.short_path))
        ctx.actions.run(
            executable = ctx.executable._action,
            arguments = [stamp.path, compiler, ctx.file._config.path, source.path, flags],
            inputs = depset(
                [source, ctx.file._config] + ctx.files._environment,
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
    attrs = {
        "_action": attr.label(
            default = ":clang_tidy_action",
            allow_single_file = True,
            executable = True,
            cfg = "exec",
        ),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_config": attr.label(default = ":clang_tidy.yaml", allow_single_file = True),
        "_environment": attr.label(default = ":environment"),
    },
)
