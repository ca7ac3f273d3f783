"""Replays a trace of requests through the real index and policies, with no KV bytes."""
