"""Seeded fuzzing of every parser. `FUZZ_CASES` makes it longer."""
