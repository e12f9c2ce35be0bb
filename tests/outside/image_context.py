"""Puts private files into a checkout, and copies what Docker's own library would send of it."""

import shutil
import sys
from pathlib import Path

from docker.utils.build import exclude_paths

PRIVATE = [
    ".env",
    ".git/config",
    "user.bazelrc",
    "data/train.txt",
    "run/final/model.safetensors",
    "run/final/config.json",
    "examples/transformer/.env",
    "examples/transformer/data/train.bin",
    "third_party/environments/id_rsa",
    "venv/include/a.h",
]

checkout, context = map(Path, sys.argv[1:])
for name in PRIVATE:
    (checkout / name).parent.mkdir(parents=True, exist_ok=True)
    (checkout / name).touch()
lines = (checkout / ".dockerignore").read_text().splitlines()
sent = exclude_paths(str(checkout), [line for line in lines if not line.startswith("#")])
assert not sent & {*PRIVATE}, f".dockerignore lets in {sorted(sent & {*PRIVATE})}"
for name in sent:
    if (checkout / name).is_file():
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(checkout / name, context / name)
