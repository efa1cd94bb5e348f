"""The layers of the native decoder. Each is written once, against the ops of any backend."""
