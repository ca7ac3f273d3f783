"""CacheBlend: reuse the KV of stored text at any position in a prompt, and recompute a small share of it.

Such KV is wrong in two ways. Its keys were rotated for other positions, which can be put right exactly. And its tokens
never attended to the text that now comes before them, which recomputing some of them puts right approximately.

The files take part in this order:

1. rope.py, once for a model, measures how its keys turn with position.
2. separator.py marks the text that must not be matched. `Cache.find` then returns the matched segments.
3. plan.py decides whether a blend beats a prefill, and how many tokens to recompute.
4. blender.py carries out the plan, with the three files that are left. It is the paper's fusor.
5. loading.py loads each layer's KV and rotates it to its new positions, pipelined with the first forward pass.
6. select.py scores the tokens, by KV deviation as in the paper, or by the attention that the question pays them.
7. passes.py has the forward passes, for that scoring and for the selective KV recompute of the chosen tokens.

On a GPU, the kernels in gpu/ do the rotation and the passes' attention.

Nothing here knows an engine. A connector supplies one function, which runs the model's forward pass.

A prompt's tokens are of three kinds. An *exact* token was stored after the same text, so its KV is what a prefill would
give. A *blended* token was stored after other text. A *new* token has no KV yet.
"""
