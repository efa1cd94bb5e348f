"""The native families. Each file maps a transformers config to a list of layers."""
