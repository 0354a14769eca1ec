"""The cute backend, beyond the contract suite, which it joins on a GPU."""
