"""Speed, memory and accuracy against their targets. Run one with `python -m benchmarks.NAME --help`."""
