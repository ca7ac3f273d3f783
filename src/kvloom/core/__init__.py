"""The vocabulary that every layer shares. It imports no torch and knows no settings.

Start with `prompt` and `model`, from which `keys` derives cache keys. `protocol` has the messages between a client
and the daemon, and `record` the format of the lower tiers. The other modules are utilities.
"""
