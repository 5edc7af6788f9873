"""Drafts: the likely rest of a turn, which a model can check in one forward pass.

`evidence` reads the context, `guesses` says what a call will hold, `drafter` writes that in the turn's
format, and `lengths` decides how much of a draft is worth its cost.
"""
