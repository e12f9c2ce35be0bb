"""Writes what an outside project would have or download: its libraries, and Bazel's own modules.

Usage: libraries.py FOLDER ENVIRONMENT BAZEL_INSTALL_BASE
"""

import shutil
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
# Bazel resolves these, though a C++ build uses none.
UNUSED_MODULES = [
    "apple_support",
    "buildozer",
    "protobuf",
    "rules_java",
    "rules_license",
    "rules_proto",
    "rules_python",
    "zlib",
]
# What Bazel expects of a module, beyond its name.
EXTENSIONS = {
    "platforms": "host = use_extension('//host:extension.bzl', 'host_platform')\n"
    "use_repo(host, 'host_platform')\n",
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def add_library(folder, environment, headers, targets, includes=("include",)):
    (folder / "include").mkdir(parents=True)
    for name in headers:
        (folder / "include" / name).symlink_to(environment / "include" / name)
    lib = environment / "lib"
    rules = ['load("@rules_cc//cc:defs.bzl", "cc_library")\n']
    for name, libraries in targets.items():
        linked = ",".join(["-Wl,--push-state,--no-as-needed", *libraries, "--pop-state"])
        linkopts = [f"-L{lib}", f"-Wl,-rpath,{lib}", linked]
        rules.append(
            f"cc_library(name = {name!r}, hdrs = glob(['include/**']), includes = {list(includes)},"
            f" linkopts = {linkopts}, visibility = ['//visibility:public'])\n"
        )
    write(folder / "BUILD.bazel", "".join(rules))


def add_abseil(folder, environment):
    libraries = [f"-l{path.stem[3:]}" for path in (environment / "lib").glob("libabsl_*.so")]
    add_library(folder, environment, ["absl"], {"absl": ["--as-needed", *sorted(libraries)]})
    for package in (environment / "include/absl").iterdir():
        names = {package.name, "core_headers"} | {header.stem for header in package.glob("*.h")}
        alias = "alias(name = {!r}, actual = '//:absl', visibility = ['//visibility:public'])\n"
        write(folder / "absl" / package.name / "BUILD.bazel", "".join(map(alias.format, names)))


def main():
    folder, environment, bazel = map(Path, sys.argv[1:])
    add_abseil(folder / "abseil-cpp", environment)
    gtest = {"gtest": ["-lgmock", "-lgtest"], "gtest_main": ["-lgmock_main"]}
    add_library(folder / "googletest", environment, ["gtest", "gmock"], gtest)
    uring = ["liburing", "liburing.h"]
    add_library(folder / "liburing", environment, uring, {"liburing": ["-luring"]})
    add_library(folder / "nlohmann_json", environment, ["nlohmann"], {"json": []})
    add_library(
        folder / "libtorch",
        environment,
        ["ATen", "c10", "caffe2", "fmt", "torch"],
        {"libtorch": ["-ltorch_cpu", "-lc10"]},
        includes=["include", "include/torch/csrc/api/include"],
    )

    shutil.copytree(CHECKOUT / "third_party/offline", folder, dirs_exist_ok=True)
    shutil.copytree(bazel / "platforms", folder / "platforms")
    write(folder / "platforms/BUILD", "")
    for name in UNUSED_MODULES:
        write(folder / name / "BUILD.bazel", "")
    for module in folder.iterdir():
        is_library = (module / "include").exists()
        rest = "bazel_dep(name = 'rules_cc')\n" if is_library else EXTENSIONS.get(module.name, "")
        write(module / "MODULE.bazel", f"module(name = {module.name!r})\n{rest}")


if __name__ == "__main__":
    main()
