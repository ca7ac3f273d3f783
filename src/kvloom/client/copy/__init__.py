"""Copies between an engine's pages and the arena, on a CPU or a GPU."""
