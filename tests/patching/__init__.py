"""`swiglu.patch` on tiny transformers models."""
