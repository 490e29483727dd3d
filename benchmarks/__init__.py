"""floatx beside its peers and ceilings. Run `python -m benchmarks --help`."""
