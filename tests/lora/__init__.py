"""One suite for `lora=`, in `mlp` and in `experts`, on every backend."""
