"""Creates a conda environment with py-rattler, for hosts that have no conda installer.

Usage: rattler_install.py PREFIX PACKAGE_CACHE SPEC...
"""

from __future__ import annotations

import asyncio
import sys
from pathlib import Path

import rattler


async def create(prefix: Path, package_cache: Path, specs: list[str]) -> None:
    overrides = rattler.VirtualPackageOverrides.from_env()
    records = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect(overrides)
    )
    await rattler.install(records, prefix, cache_dir=package_cache, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
