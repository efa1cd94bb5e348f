"""Guesses tokens ahead, so that one step can confirm several."""
