"""What users hand in and get back: tools, choices and replies."""
