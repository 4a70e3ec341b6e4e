"""The benchmarks behind tools/bench: each load, run several ways over one simulated share."""
