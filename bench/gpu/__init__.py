"""Benchmarks of the engine on a GPU. `run.py` runs them all."""
