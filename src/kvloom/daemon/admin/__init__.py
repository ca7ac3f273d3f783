"""What a daemon does for its operator: it counts, explains misses, and obeys commands."""
