"""Finds a model's files, and reads named matrices from them."""
