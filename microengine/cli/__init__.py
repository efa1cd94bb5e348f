"""The `microengine` command: flags in, printing out.

Each command imports the engine only once it runs, so that `--help` does not wait for torch.
"""
