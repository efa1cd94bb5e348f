"""The engines that users hold. They turn text into requests for the core, and tokens into text."""
