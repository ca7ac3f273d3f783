"""Fingerprints of all that KV depends on, besides tokens: weights, code, configuration, LoRA adapters and media."""
