"""The core that every protocol translates to and from. It knows no wire format.

A protocol describes what it wants in a spec. `Service` checks the spec and makes a `Generation`
of it, which runs on the engine and gives back events.
"""
