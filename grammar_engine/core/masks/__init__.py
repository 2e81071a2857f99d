"""Token masks of states."""
