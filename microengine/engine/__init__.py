"""The engines that users hold, and the step loop behind them. Start reading at `core.py`."""
