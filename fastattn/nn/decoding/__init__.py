"""The key-value cache, and a decoder that uses it."""
