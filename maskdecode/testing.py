"""For tests of your own policies, approval and tools: a model that needs no weights."""

from maskdecode.models.backends.scripted import ScriptedModel

__all__ = ["ScriptedModel"]
