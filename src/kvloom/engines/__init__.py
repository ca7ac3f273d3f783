"""Adapters that translate between an engine and `Cache`."""
