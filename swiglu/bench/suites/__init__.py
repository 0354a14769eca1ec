"""The suites. To add one, write a file that defines a `SUITE` and list it here."""

from swiglu.bench.suites import call, elementwise, first_call, flex, flex_mlp, gate_up, jax, ladder, mlp, model

# JAX goes last, as it never hands its GPU memory back.
SUITES = {
    module.SUITE.name: module.SUITE
    for module in (ladder, elementwise, gate_up, mlp, call, first_call, flex, flex_mlp, model, jax)
}
