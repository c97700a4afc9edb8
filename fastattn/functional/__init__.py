"""The public functions. Each validates its arguments, casts for autocast and picks a backend."""
