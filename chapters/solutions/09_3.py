elements = 8192 * 14336
one_each = elements / (132 * 16 * 1980)  # µs for one special function per element
memory = 6 * elements / 3.07e6
microseconds = {"sigmoid's units": 2 * one_each, "tanh's units": one_each, "whole kernel": max(one_each, memory)}
