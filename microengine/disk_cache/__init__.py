"""Keeps the prefix cache in a folder too, so that it outlasts evictions and restarts."""
