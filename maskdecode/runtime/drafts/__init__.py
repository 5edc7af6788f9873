"""Drafts: the likely rest of a turn, which a model can check in one forward pass.

evidence     reads the context, and `reading` the turn so far
copies       follows a quotation of it
guesses      says what a call will hold, and `writer` writes that in the turn's format
drafter      makes legal tokens of it
lengths      decides how much of a draft is worth its cost
speculation  ties these to a loop's passes
"""
