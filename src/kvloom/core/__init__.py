"""What every layer shares: models, prompts, keys, records and the protocol. It knows no torch and no settings."""
