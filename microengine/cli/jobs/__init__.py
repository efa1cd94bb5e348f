"""`microengine generate --input FILE --output FILE`, which answers each record on a line.

Start reading at `run.py`. This module imports nothing, so that a locked output is refused at once.
"""
