"""What `lockstep k8s` and `lockstep sbatch` write."""

import json
import os
import re
import subprocess
import sys

import pytest
from jobs import LOCKSTEP, run

HOSTILE = [
    "a b",
    "it's",
    '"x"',
    "$HOME",
    "$(PATH)",
    "$$",
    "`id`",
    "a\nb: c",
    ":",
    "-np",
    "#",
    "\\",
    "",
    "yes",
    "007",
    "é😀\x7f\x85\u2028\r",
]

# The fields of kubeflow/mpi-operator's v2beta1 swagger.json that the manifest may use.
MPIJOB_SPEC = {
    "launcherCreationPolicy": str,
    "mpiReplicaSpecs": dict,
    "runPolicy": dict,
    "slotsPerWorker": int,
}
MPIJOB_RUN_POLICY = {"activeDeadlineSeconds": int, "backoffLimit": int, "cleanPodPolicy": str}
MPIJOB_REPLICA = {"replicas": int, "restartPolicy": str, "template": dict}


def manifest(folder, kind, *flags):
    command = [
        LOCKSTEP,
        "k8s",
        f"--kind={kind}",
        "--image=example/a:1",
        "--nodes=3",
        "--nproc=2",
        "--claim=shared",
        *flags,
    ]
    return json.loads(run([*command, "--", "printf", "%s\\0", *HOSTILE], folder))


def replicas(job):
    return job["spec"].get("pytorchReplicaSpecs") or job["spec"]["mpiReplicaSpecs"]


def command_of(replica):
    """As the kubelet expands it."""
    words = replica["template"]["spec"]["containers"][0]["command"]
    return [
        re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" if found[0] == "$$" else "expanded", word)
        for word in words
    ]


def test_arguments_stay_text(tmp_path):
    pytorch = replicas(manifest(tmp_path, "pytorchjob"))
    assert (pytorch["Master"]["replicas"], pytorch["Worker"]["replicas"]) == (1, 2)
    words = command_of(pytorch["Worker"])
    assert words[:4] == ["lockstep", "run", "--nnodes=3", "--nproc=2"]
    assert words[words.index("--") + 3 :] == HOSTILE

    words = command_of(replicas(manifest(tmp_path, "mpijob", "--name=job"))["Launcher"])
    assert "MASTER_ADDR=job-worker-0.job" in words
    printed = subprocess.run(words[words.index("sh") :], check=True, capture_output=True).stdout
    assert printed.decode().split("\0")[:-1] == HOSTILE


@pytest.mark.parametrize("kind", ["pytorchjob", "mpijob"])
def test_the_ranks_get_a_name_and_keep_their_secret_on_the_volume(tmp_path, kind):
    wanted = {"LOCKSTEP_JOB": "job", "LOCKSTEP_SECRET_FILE": "/data/.lockstep/job.secret"}
    for name, replica in replicas(manifest(tmp_path, kind, "--name=job")).items():
        variables = replica["template"]["spec"]["containers"][0]["env"]
        assert {each["name"]: each["value"] for each in variables} == wanted
        assert name != "Launcher" or set(wanted) <= set(command_of(replica))


def assert_has_types(value, types):
    assert {name: type(field) for name, field in value.items()}.items() <= types.items()


def test_an_mpijob_has_only_the_operators_fields(tmp_path):
    job = manifest(tmp_path, "mpijob")
    assert (job["apiVersion"], job["kind"]) == ("kubeflow.org/v2beta1", "MPIJob")
    assert_has_types(job["spec"], MPIJOB_SPEC)
    assert_has_types(job["spec"]["runPolicy"], MPIJOB_RUN_POLICY)
    assert list(replicas(job)) == ["Launcher", "Worker"]
    for replica in replicas(job).values():
        assert_has_types(replica, MPIJOB_REPLICA)


@pytest.mark.parametrize("kind", ["pytorchjob", "mpijob"])
@pytest.mark.parametrize("flags", ["--gpus=0", "--max_restarts=2"])
def test_published_schemas(tmp_path, kind, flags):
    packages = os.environ.get("LOCKSTEP_TEST_PACKAGES") or pytest.skip(
        "the schemas are not installed"
    )

    def errors_in(job):
        script = os.path.join(os.path.dirname(__file__), "validate_manifest.py")
        env = {"PYTHONPATH": packages}
        return subprocess.run(
            [sys.executable, "-B", script],
            input=json.dumps(job),
            env=env,
            text=True,
            capture_output=True,
            check=False,
        ).stderr

    job = manifest(tmp_path, kind, *flags.split())
    assert errors_in(job) == ""
    replicas(job)["Worker"]["template"]["spec"]["container"] = []
    assert "container" in errors_in(job)
    if kind == "pytorchjob":
        job["spec"]["nprocPerNode"] = 2
        assert "nprocPerNode" in errors_in(job)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("k8s --image=a --nodes=1 --nproc=1 --name=No_Good true", "--name must be"),
        ("k8s --nodes=1 --nproc=1 true", "--image"),
        ("k8s --image=a --nodes=1 --nproc=1 true", "--claim must name"),
        ("k8s --kind=job true", "one of pytorchjob, mpijob"),
        ("sbatch --nodes=1 --nproc=1 --name=a\n#SBATCH true", "cannot hold a line break"),
        ("sbatch --nodes=1 --nproc=1 --sbatch=qos true", "--sbatch needs --OPTION"),
        ("sbatch --nodes=1 --nproc=1 --time=1m true", "less than --time"),
        ("sbatch --nodes=1 --nproc=1", "no program"),
        ("run --nproc=1 --nnodes=2 --master_addr=a true", "needs a --node_rank from 0 to 1"),
        ("run --nproc=1 --nnodes=2 --node_rank=1 true", "needs --master_addr"),
        ("run --nproc=2 --min_nproc=1 true", "--min_nproc needs --max_restarts"),
    ],
)
def test_bad_arguments_get_one_line(tmp_path, arguments, message):
    (line,) = run([LOCKSTEP, *arguments.split(" ")], tmp_path, 2).splitlines()
    assert message in line


def test_the_backoff_limit_lets_every_pod_restart_as_often_as_was_asked(tmp_path):
    limit = manifest(tmp_path, "pytorchjob", "--max_restarts=2")["spec"]["runPolicy"][
        "backoffLimit"
    ]
    # The operator gives up once the sum of all pods' restarts reaches it.
    assert 3 * 2 < limit <= 3 * 3
