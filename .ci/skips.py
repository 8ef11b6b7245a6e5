"""Say where each skipped test did run, from JUnit reports. Fail if one ran on no stack."""

import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

ran, skipped = defaultdict(set), defaultdict(set)
for report in map(Path, sys.argv[1:]):
    for case in ElementTree.parse(report).iter("testcase"):
        outcome = ran if case.find("skipped") is None else skipped
        outcome[f"{case.get('classname')}.{case.get('name')}"].add(report.stem)

for test, stacks in sorted(skipped.items()):
    others = ", ".join(sorted(ran[test])) or "NO STACK"
    print(f"{test}: skipped on {', '.join(sorted(stacks))}; ran on {others}")
sys.exit(any(not ran[test] for test in skipped))
