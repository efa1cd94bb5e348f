"""The models: a registry of families, their layers, and an adapter for the rest."""
