"""What runs as the engine starts: its checks, its GPU memory, the layout of its KV, and the plan for storing it."""
