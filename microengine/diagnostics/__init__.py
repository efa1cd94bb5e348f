"""Self-checks of the kernels, the checks of `microengine doctor`, and the trace."""
