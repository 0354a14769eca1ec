"""Alt text is read off a figure, and off the docstring of the function that draws it."""

import matplotlib.pyplot as plt
import pytest

from swiglu import course
from swiglu.course.alt_text import describe, described


@pytest.fixture(autouse=True)
def own_figures():
    with plt.rc_context():
        yield
    plt.close("all")


def test_a_diagram_is_described_by_the_first_line_of_its_docstring():
    @described
    def ring():
        """Five `stages` in a ring.

        This line is for the caller.
        """
        plt.subplots()

    ring()
    assert describe(plt.gcf()) == "Five stages in a ring."


def test_a_ladder_gives_every_bar():
    course.ladder({"eager": 400, "ours": 250}, source="Made up", title="SwiGLU")
    assert describe(plt.gcf()) == "SwiGLU. Bar chart (µs). eager: 400; ours: 250. Made up."


def test_a_sweep_names_its_axes_and_lines():
    course.sweep({"eager": {1: 2, 2: 4}, "ours": {1: 1, 2: 2}}, x="tokens", y="µs", source="Made up.")
    assert describe(plt.gcf()) == "Plot of µs against tokens. Legend: eager; ours. Made up."
