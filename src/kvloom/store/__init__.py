"""Opaque entries in a shared arena and on lower tiers. Nothing here knows tensors or tokens."""
