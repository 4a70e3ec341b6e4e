"""The benchmarks behind tools/bench: each load, run several ways over one simulated share."""

import sys
from pathlib import Path

# The package of this checkout is the one to measure, whatever else is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "lib/python"))
