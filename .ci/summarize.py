"""Counts the test cases of some Bazel runs and the other checks, and exits non-zero on a failure.

Bazel's event log names a run's reports; bazel-testlogs also holds those of earlier runs.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree

Verdict = Literal["passed", "failed", "skipped"]
Result = tuple[Verdict, str]


def verdict_of(case: ElementTree.Element) -> Verdict:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if case.find("skipped") is not None or case.get("status") == "notrun":
        return "skipped"
    return "passed"


def results_of_test(label: str, run: dict[str, Any]) -> Iterator[Result]:
    verdicts = []
    for output in run.get("testActionOutput", []):
        if output["name"] != "test.xml":
            continue
        try:
            report = ElementTree.parse(unquote(urlparse(output["uri"]).path))
        except (OSError, ElementTree.ParseError) as error:
            yield "failed", f"{label}: unreadable report ({error})"
            return
        for case in report.iter("testcase"):
            verdicts.append(verdict_of(case))
            yield verdicts[-1], f"{label} {case.get('classname', '')}.{case.get('name')}"
    if run["status"] != "PASSED" and "failed" not in verdicts:
        yield "failed", f"{label}: {run['status']} outside any test case"
    elif not verdicts:
        yield "failed", f"{label}: it has no test case"


def results_of_bazel(logs: list[Path], status: int) -> list[Result]:
    results: list[Result] = []
    for line in (line for log in logs if log.exists() for line in log.read_text().splitlines()):
        event = json.loads(line)
        if "testResult" in event:
            results += results_of_test(event["id"]["testResult"]["label"], event["testResult"])
        elif "completed" in event and not event["completed"].get("success"):
            results.append(("failed", f"{event['id']['targetCompleted']['label']}: did not build"))
    if status != 0 and all(verdict != "failed" for verdict, _ in results):
        results.append(("failed", f"Bazel exited with code {status}"))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=Path, nargs="+", help="from --build_event_json_file")
    parser.add_argument("--bazel-status", type=int, required=True)
    parser.add_argument("--passed", action="append", default=[], metavar="CHECK")
    parser.add_argument("--failed", action="append", default=[], metavar="CHECK")
    arguments = parser.parse_args()

    results = results_of_bazel(arguments.events, arguments.bazel_status)
    results += [("passed", check) for check in arguments.passed]
    results += [("failed", check) for check in arguments.failed]
    for verdict, name in results:
        if verdict != "passed":
            print(f"{verdict}: {name}")
    count = [verdict for verdict, _ in results].count
    skipped = f", {count('skipped')} skipped" if count("skipped") else ""
    print(f"{count('passed')} passed, {count('failed')} failed{skipped}")
    return 1 if count("failed") else 0


if __name__ == "__main__":
    sys.exit(main())
