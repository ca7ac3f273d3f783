"""Optional features. A plain text request on an engine with default settings runs none of this code."""
