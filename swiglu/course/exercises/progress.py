"""Which exercises the reader has passed. Each has an empty file beside the notebooks, so kernels can run at once."""

import itertools
import sys
from pathlib import Path

PASSED = Path(".passed")
# The solutions are looked for beside the notebook, and then in the checkout that holds this package.
SOLUTIONS = (Path("solutions"), Path(__file__).parents[3] / "chapters" / "solutions")


def note_passed(id: str) -> None:
    """Only a check in a notebook counts, so that a script or a test leaves no files where it runs."""
    if "IPython" not in sys.modules or sys.modules["IPython"].get_ipython() is None:
        return
    try:
        PASSED.mkdir(exist_ok=True)
        (PASSED / id).touch()
    except OSError as error:
        print(f"course.progress() will not remember this: {error}")


def progress() -> None:
    """Show which exercises you have passed in this folder's notebooks, and which comes next. It outlasts a restart."""
    # The solutions' names give the ids. The exercises themselves would import Triton, JAX and CuTe DSL.
    ids = sorted({path.stem.replace("_", ".") for folder in SOLUTIONS for path in folder.glob("[0-9]*_[0-9]*.py")})
    if not ids:
        raise FileNotFoundError("There is no solutions folder here: open a notebook in the repository's workbook")
    left = [id for id in ids if not (PASSED / id).exists()]
    for chapter, exercises in itertools.groupby(ids, _chapter):
        print(chapter, *("○" if id in left else "✓" for id in exercises))
    print(f"{len(ids) - len(left)} of {len(ids)} passed.", *([f"Next is exercise {left[0]}."] if left else []))


def _chapter(id: str) -> str:
    return id.partition(".")[0]
