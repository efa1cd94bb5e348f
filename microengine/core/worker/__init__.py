"""Runs the steps that the scheduler plans, on the device that holds the model."""
