"""Reusing KV at any position: move it there, and recompute a part. Every engine runs this one implementation."""
