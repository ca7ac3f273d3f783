"""Inspecting a model in memory without running it: its fingerprint, and any patch or hook that no fingerprint covers.

    identity.py           the fingerprint, which is made from:
      tensor_digests.py     the weights
      module_attributes.py  the other attributes of modules, as value_describer.py describes them
      model_code.py         the model's own code, which reachable_code.py finds from `forward`
    patches.py            whether a name in a library was replaced
    hooks.py              whether forward hooks change tensors; hook_source.py reads their source
    checkpoint_origin.py  which checkpoint gives exactly this model, so that other engines share its KV
    introspection.py      what a callable is made of, and whose code that is

*Library code* is that of torch, transformers, PEFT and the like, and is trusted to compute what the weights and the
configuration say. *Own code* is any other, such as remote code or a user's module, and is hashed into the fingerprint.
A *patch* replaces library code, and makes the model run uncached.

Invariant: what is hashed here is stored data. A change to any hashed string, label or nesting loses all cached KV.
"""
