"""Adds up what tools/check recorded: NAME.status for each step, and NAME.xml for a test suite."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def outcome_of(case: ElementTree.Element) -> str:
    details = {child.tag for child in case}
    if details & {"failure", "error"}:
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


def main(results: Path) -> int:
    total: Counter[str] = Counter()
    for status_file in sorted(results.glob("*.status")):
        counts = count_step(status_file)
        if counts["failed"]:
            print(f"FAILED: {status_file.stem}")
        total += counts
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return int(total["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
