"""Adapters. Each module imports its host; nothing else in maskdecode does."""
