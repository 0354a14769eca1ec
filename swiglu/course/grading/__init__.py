"""The kinds of exercise, and how an answer to each is graded. The exercises themselves are in `exercises`."""
