"""What the back ends' cost models share."""


def with_memory(compute: float, weight_bytes: int) -> float:
    """A smooth maximum of the microseconds to compute and those to read the weights at 3 TB/s."""
    return (compute**4 + (weight_bytes / 3e6) ** 4) ** 0.25
