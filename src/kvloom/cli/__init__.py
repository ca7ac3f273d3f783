"""The `kvloom` command."""
