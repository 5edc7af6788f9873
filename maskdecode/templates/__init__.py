"""Learns a chat template's format and its needs, by rendering made-up chats through it."""
