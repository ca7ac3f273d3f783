"""The connectors: one package for each engine, which translates between that engine's interface and kvloom's client.

A connector says whose KV it is and where it lies, and knows nothing of tiers. The loose modules are what connectors
share. docs/extending.md says how to add one, and trtllm/ is the shortest to copy from.
"""
