"""The workloads and measurements behind `microengine bench`."""
