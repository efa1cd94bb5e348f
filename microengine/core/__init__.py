"""The step loop, and all that it needs to turn token ids into token ids. Start at `engine.py`."""
