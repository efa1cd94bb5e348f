"""Loads a model onto its device, sizes its KV cache, and puts the core together."""
