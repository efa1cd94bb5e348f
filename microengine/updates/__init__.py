"""Changes a loaded model: its weights, its adapters, and whether it holds its memory."""
