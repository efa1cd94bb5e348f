"""Replicas on Ray Serve, and batch jobs on Ray Data. The names listed here are public."""

try:
    from .data import generate
    from .serve import build_app
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}: pip install 'microengine[ray]'", name=error.name
    ) from error

__all__ = ["build_app", "generate"]
