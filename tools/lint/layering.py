"""Checks that each header comes from a direct dependency, so that Bazel's visibility applies to it.

GCC has no layering check, and the installed Abseil is one library, so the build notices neither a
missing dependency on a layer nor one that a user's Abseil would need. The same goes for libtorch,
whose headers are on the installed compiler's path, but which may be an indirect dependency.
Arguments are BUILD files.
"""

import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

INCLUDE = re.compile(r'^#include "((?:lockstep|absl)/.*?)"', re.MULTILINE)
LIBTORCH_INCLUDE = re.compile(r"^#include <(?:ATen|c10|torch)/", re.MULTILINE)


@dataclass
class Target:
    label: str
    sources: list[Path]
    headers: list[Path]
    deps: set[str]
    public_deps: set[str]


def full_label(label: str, package: str) -> str:
    if label.startswith(":"):
        return f"//{package}{label}"
    return label if ":" in label else f"{label}:{label.rpartition('/')[2]}"


def strings_in(call: ast.Call, *attributes: str) -> list[str]:
    """Those of every branch of a select()."""
    return [
        node.value
        for keyword in call.keywords
        if keyword.arg in attributes
        for node in ast.walk(keyword.value)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]


def targets_in(build_file: Path) -> Iterator[Target]:
    folder = build_file.parent
    package = "/".join(folder.parts)
    for call in ast.walk(ast.parse(build_file.read_text())):
        if isinstance(call, ast.Call) and (names := strings_in(call, "name")):
            files = [folder / name for name in strings_in(call, "src", "srcs", "hdrs")]
            deps = strings_in(call, "deps", "implementation_deps")
            yield Target(
                f"//{package}:{names[0]}",
                [file for file in files if file.suffix in (".cc", ".cu", ".h") and file.exists()],
                [folder / name for name in strings_in(call, "hdrs")],
                {full_label(dep, package) for dep in deps},
                {full_label(dep, package) for dep in strings_in(call, "deps")},
            )


def abseil_target(header: Path) -> str:
    if header.stem == "thread_annotations":
        return "@abseil-cpp//absl/base:core_headers"
    if header.stem == "usage_config":
        return "@abseil-cpp//absl/flags:config"
    is_lumped = header.parent.name in ("strings", "time") and header.stem != "str_format"
    return f"@abseil-cpp//{header.parent}:{header.parent.name if is_lumped else header.stem}"


def reaches_libtorch(deps: set[str], by_label: dict[str, Target]) -> bool:
    return any(dep.startswith("@libtorch") for dep in deps) or any(
        reaches_libtorch(by_label[dep].public_deps, by_label) for dep in deps & by_label.keys()
    )


def missing_dependencies(targets: list[Target]) -> Iterator[tuple[Target, Path, str]]:
    owners = {f"lockstep/{header}": each.label for each in targets for header in each.headers}
    public = INCLUDE.findall(Path("lockstep.h").read_text())
    by_label = {target.label: target for target in targets}
    for target in targets:
        for source in target.sources:
            text = source.read_text()
            if LIBTORCH_INCLUDE.search(text) and not reaches_libtorch(target.deps, by_label):
                yield target, source, "@libtorch"
            for header in INCLUDE.findall(text):
                owner = owners.get(header) or abseil_target(Path(header))
                is_public = header in public and "//:lockstep" in target.deps
                if owner != target.label and owner not in target.deps and not is_public:
                    yield target, source, owner


def main() -> int:
    targets = [target for name in sys.argv[1:] for target in targets_in(Path(name))]
    missing = list(missing_dependencies(targets))
    for target, source, owner in missing:
        print(f"{source}: {target.label} needs {owner} in its deps")
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
