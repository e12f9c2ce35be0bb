"""libtorch, for a project that has no target of its own for it. See docs/installing.md."""

load("//third_party:cuda.bzl", "cuda_repository")
load("//third_party:libtorch.bzl", "libtorch_repository")

# buildifier: disable=unnamed-macro
def lockstep_libtorch():
    """Defines @libtorch from $LIBTORCH_ROOT and @cuda from $CUDA_HOME, unless they exist."""
    for name, repository in [("libtorch", libtorch_repository), ("cuda", cuda_repository)]:
        if not native.existing_rule(name):
            repository(name = name)

def _libtorch(_):
    libtorch_repository(name = "libtorch")
    cuda_repository(name = "cuda")

libtorch = module_extension(
    implementation = _libtorch,
    doc = "lockstep_libtorch(), for MODULE.bazel.",
)
