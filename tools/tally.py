"""Adds up what tools/check recorded: NAME.status for each step, and NAME.xml for a test suite."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

FAILURES = {"failure", "error"}
SHOWN_LINES = 10


def outcome_of(case: ElementTree.Element) -> str:
    details = {child.tag for child in case}
    if details & FAILURES:
        return "failed"
    return "skipped" if "skipped" in details else "passed"


def count_step(status_file: Path) -> Counter[str]:
    """A suite counts as its tests, and any other step as one."""
    report = status_file.with_suffix(".xml")
    counts = Counter(map(outcome_of, ElementTree.parse(report).iter("testcase")) if report.exists() else ())
    if int(status_file.read_text()) != 0:
        counts["failed"] = max(counts["failed"], 1)  # a suite can crash with every reported test passed
    elif not counts:
        counts["passed"] = 1
    return counts


def explain(status_file: Path) -> list[str]:
    """What failed, since the step's own output may be far above the end of a long log."""
    report = status_file.with_suffix(".xml")
    if report.exists():
        cases = ElementTree.parse(report).iter("testcase")
        return [
            f"{case.get('name')}: {child.get('message', '')}".splitlines()[0]
            for case in cases
            for child in case
            if child.tag in FAILURES
        ]
    start = f"==> {status_file.stem}"
    for log in status_file.parent.glob("*.log"):
        _, found, rest = log.read_text(errors="replace").partition(f"{start}\n")
        if found:
            return rest.partition(f"{start}: status")[0].splitlines()
    return []


def main(results: Path) -> int:
    total: Counter[str] = Counter()
    for status_file in sorted(results.glob("*.status")):
        counts = count_step(status_file)
        if counts["failed"]:
            print(f"FAILED: {status_file.stem}")
            for line in explain(status_file)[-SHOWN_LINES:]:
                print(f"  {line}")
        total += counts
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return int(total["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
