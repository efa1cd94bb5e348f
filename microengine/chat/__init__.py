"""Conversations: how messages become a prompt, and how a reply becomes reasoning, text and calls.

`encoder` is the way in and `reply` the way out. A reader of the step loop can skip the rest.
"""
