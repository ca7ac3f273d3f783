"""The `kvloom` command. `main` lists the subcommands, and is the place to start reading."""
