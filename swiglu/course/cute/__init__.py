"""The course's tools for CuTe DSL. Unlike the rest of `swiglu.course`, these modules import it."""
