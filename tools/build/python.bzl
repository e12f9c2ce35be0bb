"""Python programs and tests, run by the environment's interpreter, which has PyTorch.

Bazel's own Python rules would download a toolchain. Modules import their siblings by plain name.
"""

_PYTHON = "@python_environment//:python"

def _paths(programs):
    return {variable: "$(rootpath {})".format(label) for variable, label in programs.items()}

def lockstep_py_binary(name, srcs = [], data = [], programs = {}, **kwargs):
    """NAME.py, for `bazel run`.

    Args:
      name: The target's name.
      srcs: The modules that it imports.
      data: Other files that it reads.
      programs: Environment variables, each to hold the relative path of the given binary.
      **kwargs: For sh_binary.
    """
    native.sh_binary(
        name = name,
        srcs = [_PYTHON],
        args = ["-B", "$(rootpath {}.py)".format(name)],
        data = [name + ".py"] + srcs + data + programs.values(),
        env = _paths(programs),
        **kwargs
    )

def lockstep_py_test(name, main = None, srcs = [], data = [], programs = {}, size = "medium", offline = True, **kwargs):
    """The pytest tests in NAME.py. Select among them with `--test_arg=-kWORD`.

    Args:
      name: The target's name.
      main: The file with the tests, if it is not NAME.py.
      srcs: The modules that it imports.
      data: Other files that it reads.
      programs: Environment variables, each to hold the relative path of the given binary.
      size: As for any test.
      offline: Whether transformers is kept from downloading.
      **kwargs: For sh_test.
    """
    main = main or name + ".py"
    native.sh_test(
        name = name,
        srcs = [_PYTHON],
        args = [
            "-B -m pytest -p no:cacheprovider",
            # pytest expands the variable.
            "--junitxml=$$XML_OUTPUT_FILE",
            "$(rootpath {})".format(main),
        ],
        data = [main] + srcs + data + programs.values(),
        env = _paths(programs) | {"HF_HUB_OFFLINE": str(int(offline))},
        size = size,
        **kwargs
    )
