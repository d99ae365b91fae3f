"""Tables: reading them, learning their columns, encoding them, and writing results."""
