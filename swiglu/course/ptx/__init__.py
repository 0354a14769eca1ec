"""The PTX interpreter, which runs whole CuTe kernels, and the inline PTX of Triton and Pallas kernels, on the CPU.

`syntax` parses an instruction and `machine` executes it. `kernel` adds branches and global memory to the machine, and
`inline` binds a snippet's operands to its registers.
"""
