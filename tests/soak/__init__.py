"""The fault soak, which docs/soak.md describes."""
