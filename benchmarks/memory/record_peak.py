"""Usage: record_peak.py FOLDER PROGRAM...

Runs one rank, and writes its peak resident memory, in bytes, to FOLDER/RANK. The kernel keeps that
figure, so no peak is too short to be seen. Pages that ranks share are divided among them.
"""

import contextlib
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path


def others_share(pid: int) -> int:
    """In KiB, of the shared memory that the process has touched."""
    with contextlib.suppress(OSError, IndexError):
        # From one reading, as the process may be unmapping them.
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        shared, private, own = (
            int(re.findall(rf"{key}_Dirty:\s+(\d+)", text)[0])
            for key in ["Shared", "Private", "Pss"]
        )
        return shared + private - own
    return 0


if __name__ == "__main__":
    shared = 0
    with subprocess.Popen(sys.argv[2:]) as rank:
        while (status := rank.poll()) is None:
            shared = max(shared, others_share(rank.pid))
            time.sleep(0.05)
    kibibytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss - shared
    Path(sys.argv[1], os.environ["RANK"]).write_text(str(kibibytes * 1024))
    # As a shell reports a signal.
    sys.exit(status if status >= 0 else 128 - status)
