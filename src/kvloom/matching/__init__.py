"""Finding stored text at any position of a prompt. It needs no torch, and knows nothing of KV."""
