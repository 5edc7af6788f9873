"""What several adapters have in common. Nothing here imports a host."""
