"""English prose that needs no download: Python's reference manual, on one line."""

from pydoc_data.topics import topics

PROSE = " ".join(" ".join(topics.values()).split())
