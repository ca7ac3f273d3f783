"""Finding stored text at any position of a prompt. It needs no torch, and knows nothing of KV."""

WINDOW, RUN = 16, 32  # an anchor's tokens, and the most from one anchor to the next
SHORTEST = 32  # a shorter match is not worth its seam
