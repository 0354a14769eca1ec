"""The course's tools: set-up, graders, tracer, compile reports and profiles. docs/course-tools.md describes them.

Importing this does not import Triton, so that `setup` can still choose its mode.
"""

from swiglu.bench import style
from swiglu.bench.peers import compiled
from swiglu.course.exercises.solutions import solution
from swiglu.course.grading.verdict import check
from swiglu.course.profiles.charts import ladder, modelled, roofline, sweep
from swiglu.course.profiles.profile import observe, profile, say
from swiglu.course.reports.compiler import CompileError, compile_report, compile_reports
from swiglu.course.runtime.listing import source
from swiglu.course.runtime.mode import setup
from swiglu.course.sample import activations
from swiglu.course.tracing.bounds import OutOfBounds
from swiglu.course.tracing.memory import ledger
from swiglu.course.tracing.tracer import trace

__all__ = [
    "CompileError",
    "OutOfBounds",
    "activations",
    "check",
    "compile_report",
    "compile_reports",
    "compiled",
    "ladder",
    "ledger",
    "modelled",
    "observe",
    "profile",
    "roofline",
    "say",
    "setup",
    "solution",
    "source",
    "style",
    "sweep",
    "trace",
]
