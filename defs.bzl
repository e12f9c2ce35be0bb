"""Build macros for projects that use Lockstep."""

load("@rules_cc//cc:defs.bzl", "cc_test")

def lockstep_test(name, ranks, deps = [], env = {}, **kwargs):
    """A GoogleTest in which `lockstep::testing::run_on_ranks` starts real processes.

    It links Lockstep, "lockstep/testing.h" and GoogleTest's main().

    Args:
      name: The target's name.
      ranks: How many ranks a call starts, unless it names another number.
      deps: As for cc_test.
      env: As for cc_test.
      **kwargs: For cc_test.
    """
    if type(ranks) != "int" or ranks < 1:
        fail("{}: ranks must be a positive integer, not {}".format(name, repr(ranks)))

    # Through a private target, so that `deps` may name the same libraries.
    cc_test(
        name = name,
        deps = deps + [Label("//tests/harness:main")],
        env = env | {"LOCKSTEP_TEST_RANKS": str(ranks)},
        **kwargs
    )
