"""The fingerprint of a folder of kernels."""

import pytest

from swiglu.bench.fingerprint import DENSE_KERNELS, JAX_KERNELS, KERNELS, Kernels
from swiglu.bench.suites import SUITES

SOURCE = '''"""A module."""
BLOCK = 64

def kernel(x, *, width: int = 8):
    """Some words."""
    assert x, f"{x!r:>{width}} is " f"not {BLOCK=}"  # A comment.
    return [y * 2 for y in x]
'''


@pytest.fixture
def of(tmp_path_factory):
    def of(files):
        folder = tmp_path_factory.mktemp("kernels")
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
        return Kernels(folder, KERNELS.without).fingerprint()

    return of


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("A comment.", "Another.", False),
        ("Some words.", "Other words.", False),
        ('"""A module."""', "", False),
        ("\n", "\r\n", False),
        ("64", "128", True),
        ("y * 2", "y + 2", True),
    ],
)
def test_only_code_counts(of, old, new, matters):
    assert (of({"a/b.py": SOURCE}) != of({"a/b.py": SOURCE.replace(old, new)})) == matters


def test_names_of_files_and_unreachable_files_do_not_count(of):
    unreachable = dict.fromkeys(["triton/interpreter.py", "interpreter/casts.py", "pallas/gpu.py"], "x = 1")
    assert of({"a.py": SOURCE}) == of({"triton/b.py": SOURCE} | unreachable) != of({"a.py": SOURCE, "b.py": "x = 1"})


def test_it_is_the_same_on_every_python_version(of):
    assert of({"a.py": SOURCE}) == "a7af87f2fb75a539"


def test_a_folder_without_kernels_is_an_error(of):
    with pytest.raises(ValueError, match="no kernels"):
        of({})


@pytest.mark.parametrize("kernels", [KERNELS, JAX_KERNELS])
def test_each_name_that_is_left_out_exists_in_the_package(kernels):
    everything = Kernels(kernels.folder).files()
    assert all(Kernels(kernels.folder, (name,)).files() != everything for name in kernels.without)
    assert kernels.files()


def test_the_kernels_for_experts_and_adapters_count_only_in_the_suites_that_time_them():
    left_out = {path.stem for path in KERNELS.files() if path not in DENSE_KERNELS.files()}
    assert "grouped" in left_out and "backends" not in left_out
    for suite in SUITES.values():
        assert (suite.kernels is KERNELS) == any(case.experts or case.rank for case in suite.cases)
