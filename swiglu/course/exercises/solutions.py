"""The answers. That of exercise 03.2 is the last thing that chapters/solutions/03_2.py defines."""

from swiglu.course import exercises
from swiglu.course.exercises.progress import SOLUTIONS
from swiglu.course.runtime.listing import Listing


def solution(id: str) -> Listing:
    """Show the answer to an exercise. It runs as it stands, pasted into a cell."""
    exercises.find(id)
    name = f"{id.replace('.', '_')}.py"
    for folder in SOLUTIONS:
        if (folder / name).is_file():
            return Listing((folder / name).read_text(encoding="utf-8").rstrip())
    raise FileNotFoundError(f"solutions/{name} is not here: open the notebook in the repository's chapters folder")
