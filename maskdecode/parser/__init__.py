"""From what a model wrote to a `Reply`, whole or as it arrives."""
