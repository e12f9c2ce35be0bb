"""Turns Bazel's compile actions, on standard input, into a compilation database.

Bazel's links to headers come and go with each build, so the commands name the checkout instead.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

GCC_ONLY = ("-fno-canonical-system-headers", "-frandom-seed", "-MD")


def editor_arguments(arguments: list[str], output_base: Path) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if word in ("-MF", "-o", "-iquote"):
            next(words)
        elif word.startswith("external/"):
            yield str(output_base / word)
        elif not word.startswith(("-Ibazel-out/", *GCC_ONLY)):
            yield word


def main() -> None:
    output_base = Path(sys.argv[1])
    checkout = Path.cwd()
    # Makes "lockstep/fsdp/engine/engine.h" and "lockstep/testing.h" resolve.
    includes = []
    for name, folder in [("library", checkout), ("harness", checkout / "tests/harness")]:
        link = output_base / "editor" / name / "lockstep"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
        includes.append(f"-I{link.parent}")

    commands = {}
    for action in json.load(sys.stdin)["actions"]:
        arguments = [*editor_arguments(action["arguments"], output_base), *includes]
        source = arguments[arguments.index("-c") + 1]
        if not source.startswith("bazel-out/"):
            commands[source] = {"directory": str(checkout), "file": source, "arguments": arguments}
    json.dump(list(commands.values()), sys.stdout, indent=1)


if __name__ == "__main__":
    main()
