"""KV as tensors: pages, and the copies between them and the arena. torch starts here."""
