"""The tiers below RAM."""
