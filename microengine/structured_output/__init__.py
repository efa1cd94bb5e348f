"""Holds replies to a grammar, whose masks are computed beside the steps."""
