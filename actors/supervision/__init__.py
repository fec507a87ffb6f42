"""Tasks: their lifecycle, the ownership tree, waits, the actors that run them, and recovery."""
