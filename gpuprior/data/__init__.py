"""Tables, their schema, and batches of them."""
