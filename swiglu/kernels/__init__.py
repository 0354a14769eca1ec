"""The backends. Each plans a call: operands in, and a launcher or a refusal out.

`interface.py` says what a backend is asked, and `backends.py` which one is asked first. There is a package for each
kernel language.
"""
