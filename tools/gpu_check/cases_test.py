"""The GPU check's runner, on a shell script that answers as a GoogleTest does."""

import os
import time
from pathlib import Path

from cases import run_programs

PROGRAM = """#!/bin/sh
case $1 in
  --gtest_list_tests) printf 'Running main() from x.cc\\nA/Suite.\\n'; printf '  %s\\n' $CASES ;;
  *=A/Suite.Passes/0) echo '[  PASSED  ] 1 test.' ;;
  *=A/Suite.Skips) echo '[  SKIPPED ] A/Suite.Skips'; echo '[  PASSED  ] 0 tests.' ;;
  *=A/Suite.Fails) echo '[  PASSED  ] 1 test.'; exit 1 ;;
  *=A/Suite.Hangs) sleep 600 ;;
esac
"""


def verdicts(folder: Path, cases: str, seconds: float, script: str = PROGRAM) -> list[str]:
    program = folder / "program"
    program.write_text(script)
    program.chmod(0o755)
    env = {**os.environ, "CASES": cases}
    return [r.verdict for r in run_programs([program], env, time.monotonic() + seconds, 1)]


def test_only_a_case_that_ran_has_passed(tmp_path: Path) -> None:
    cases = "Passes/0#GetParam()=1 Skips Fails SaysNothing DISABLED_Case"
    assert verdicts(tmp_path, cases, 60) == ["passed", "skipped", "failed", "failed"]


def test_the_deadline_ends_a_case_and_starts_no_more(tmp_path: Path) -> None:
    assert verdicts(tmp_path, "Hangs Passes/0", 3) == ["out of time"] * 2


def test_a_program_that_cannot_start_has_failed(tmp_path: Path) -> None:
    assert verdicts(tmp_path, "", 60, "#!/bin/sh\nexit 127") == ["failed"]
