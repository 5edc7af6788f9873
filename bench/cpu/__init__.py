"""The CPU benchmark: maskdecode and its peers replay the same tokens, each in a process of its own."""
