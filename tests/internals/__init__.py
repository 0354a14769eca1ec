"""What the library assumes of the private names of torch."""
