"""Server-driven transfer: a copier process beside the daemon does an engine's loads and stores."""
