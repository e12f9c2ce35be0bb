"""Checks the job on standard input, and says on standard error what is wrong with it.

A PyTorchJob's own fields are checked against the models that Kubeflow generates from the operator's
schema, and every pod template against Kubernetes' schema.
"""

import importlib.util
import json
import re
import sys
import types
from pathlib import Path

import kubernetes_validate

# Only the models are wanted. The package's own start-up needs a cluster client.
for name in ["kubeflow", "kubeflow.training"]:
    if name == "kubeflow":
        root = Path(importlib.util.find_spec(name).submodule_search_locations[0])
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(root.parent.joinpath(*name.split(".")))]
models = importlib.import_module("kubeflow.training.models")


def check(value, kind, path):
    if entries := re.fullmatch(r"dict\(str, (\w+)\)", kind):
        for key, entry in value.items():
            check(entry, entries[1], f"{path}.{key}")
    elif kind.startswith("Kubeflow"):
        model = getattr(models, kind)
        kinds = {key: model.openapi_types[field] for field, key in model.attribute_map.items()}
        for key, entry in value.items():
            check(entry, kinds[key], f"{path}.{key}")
    elif kind in ("str", "int", "bool") and type(value).__name__ != kind:
        sys.exit(f"{path} must be {kind}")


job = json.load(sys.stdin)
if job["kind"] == "PyTorchJob":
    check(job, "KubeflowOrgV1PyTorchJob", "")
for replica in (job["spec"].get("pytorchReplicaSpecs") or job["spec"]["mpiReplicaSpecs"]).values():
    template = {
        "apiVersion": "v1",
        "kind": "PodTemplate",
        "metadata": job["metadata"],
        "template": replica["template"],
    }
    kubernetes_validate.validate(template, kubernetes_validate.utils.latest_version(), strict=True)
