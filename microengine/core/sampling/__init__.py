"""Turns logits into tokens, with the penalties, masks and noise of each request."""
