"""The source files of some C++ targets and all that they depend on, for tests that read them."""

_SourcesInfo = provider("A target's own and inherited sources.", fields = ["files"])

def _collect(target, ctx):
    if target.label.workspace_name:
        return [_SourcesInfo(files = depset())]
    own = getattr(ctx.rule.files, "srcs", []) + getattr(ctx.rule.files, "hdrs", [])
    deps = getattr(ctx.rule.attr, "deps", []) + getattr(ctx.rule.attr, "implementation_deps", [])
    return [_SourcesInfo(files = depset(
        [file for file in own if file.is_source],
        transitive = [dep[_SourcesInfo].files for dep in deps],
    ))]

_collector = aspect(_collect, attr_aspects = ["deps", "implementation_deps"])

def _sources(ctx):
    files = depset(ctx.files.srcs, transitive = [dep[_SourcesInfo].files for dep in ctx.attr.deps])
    listing = ctx.actions.declare_file(ctx.label.name + ".txt")
    ctx.actions.write(listing, "\n".join([file.short_path for file in files.to_list()]))
    return [DefaultInfo(runfiles = ctx.runfiles([listing], transitive_files = files))]

sources = rule(
    _sources,
    doc = "As data, gives those files, `srcs`, and a list of all in NAME.txt.",
    attrs = {"deps": attr.label_list(aspects = [_collector]), "srcs": attr.label_list(allow_files = True)},
)
