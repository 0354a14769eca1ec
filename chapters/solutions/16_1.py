# Reading and writing a weight takes as long as a GEMM of 2 · 295 rows. An expert gets 8 rows from 128 tokens.
merge_tokens = {"dense": 10 * 2 * 295, "Qwen3-30B": 10 * 2 * 295 * 128 / 8}
