"""The cute back end, beyond the contract suite, which it joins on a GPU."""
