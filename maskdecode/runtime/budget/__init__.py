"""Ending a turn validly within a budget of tokens.

`moves` says which bytes bring a state nearer to the end, `routes` spells those in few enough tokens, and
`token_budget` allows a token only if a route still fits behind it.
"""
