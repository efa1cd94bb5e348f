"""Moves a prompt's cache from the server that prefilled it to one that decodes.

It works through the prefix cache. A producer keeps a prompt's cached parts under a lease. A
consumer copies them into its own prefix cache, and then runs the request as usual. So a transfer
that fails costs only time.
"""
