"""Daemons that serve each other: a directory of hints in Valkey or Redis, and the peers that confirm them."""
