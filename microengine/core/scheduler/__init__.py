"""Decides which tokens each step computes. It works in plain integers and imports no torch."""
