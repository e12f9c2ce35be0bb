"""Usage: record_peak.py FOLDER PROGRAM...

Runs one rank, and writes its peak resident memory, in bytes, to FOLDER/RANK. The kernel keeps that
figure, so no peak is too short to be seen.
"""

import os
import resource
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    status = subprocess.run(sys.argv[2:], check=False).returncode
    kibibytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    Path(sys.argv[1], os.environ["RANK"]).write_text(str(kibibytes * 1024))
    # As a shell reports a signal.
    sys.exit(status if status >= 0 else 128 - status)
