"""Records what a function does to memory: bounds checks, traces and their pictures, and ledgers."""
