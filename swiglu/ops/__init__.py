"""The ops, one to a file, each with its operands, checks, outputs, gradient and FLOPs. They are above all backends.

`routing.py` leads from a public function to its op. `operator.py` is what the ops have in common, and `library.py`
registers them with torch. `schema.py`, `checks.py` and `sharding.py` hold what follows from an op's operands.
`gemm.py` has the plain GEMMs, which are torch's, and `gate_up_gemm.py` the fused one, which several ops use.
`linear.py` is the plain GEMM on a quantised weight, and `mlp_weight_only.py` the MLP on three of them.
`mlp_plans.py` has the launches of an MLP on quantised weights.
`experts/` has the ops for routed experts, and `lora/` those for adapters. `composed.py` plans several ops as one,
and `joined.py` gives them one autograd node.
"""
