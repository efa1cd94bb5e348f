"""Replays recorded steps, in place of their many launches."""
