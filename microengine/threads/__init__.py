"""The threads that work beside an engine's steps."""
