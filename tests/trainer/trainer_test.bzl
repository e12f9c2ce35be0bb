"""Tests of whole runs of the trainer."""

load("//tools/build:python.bzl", "lockstep_py_test")

def trainer_test(name, srcs = [], programs = {}, tags = [], slow = False, **kwargs):
    """The pytest tests in NAME.py, on the CPU and, as NAME_on_stand_in, on the stand-in GPU.

    Args:
      name: The first target's name.
      srcs: The modules that it imports.
      programs: As for lockstep_py_test, besides TRAIN.
      tags: For both targets.
      slow: Whether the second is left to .ci/repeats.
      **kwargs: For lockstep_py_test.
    """
    for suffix, trainer, more_tags in [
        ("", "//examples/transformer:train", []),
        ("_on_stand_in", "//tests/stand_in:train", ["stand_in"] + (["manual", "repeat"] if slow else [])),
    ]:
        lockstep_py_test(
            name = name + suffix,
            main = name + ".py",
            srcs = ["trainer_job.py"] + srcs,
            programs = programs | {"TRAIN": trainer},
            tags = tags + more_tags,
            **kwargs
        )
