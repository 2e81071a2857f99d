"""The shortest text that completes a state."""
