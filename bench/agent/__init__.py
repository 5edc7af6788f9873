"""Benchmarks of the agent loop. docs/agent-benchmarks.md has their commands."""
