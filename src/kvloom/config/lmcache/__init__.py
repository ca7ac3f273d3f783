"""LMCache's names, mapped to ours in this one place."""
