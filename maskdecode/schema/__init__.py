"""From a JSON Schema to the shapes that its values may have."""
