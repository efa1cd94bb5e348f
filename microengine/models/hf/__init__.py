"""Runs a model that has no native family on transformers' own modules."""
