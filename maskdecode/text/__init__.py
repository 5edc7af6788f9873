"""Messages to a prompt, and a turn to a reply."""
