"""The benchmarks. Run each from the repository's root, like `python -m bench.cpu.memory`."""
