"""The side that runs in an engine's process: `Cache`, its connection to the daemon, and the copies of KV."""
