"""Splits a model over several ranks. A reader of the core can skip it."""
