"""The site, built from the real chapters as `make site` builds it, and its extensions on small made-up books."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup

from swiglu import __version__
from swiglu.course import solution

ROOT = Path(__file__).parents[2]
NOTEBOOKS = [*sorted(ROOT.glob("chapters/*.ipynb")), *ROOT.glob("chapters/xla/*.ipynb")]
SOLUTIONS = {path.stem.replace("_", "."): path for path in ROOT.glob("chapters/solutions/[0-9]*.py")}
HINT = "<details><summary>Hint 1</summary>\n\nThink.\n\n</details>"

pytestmark = pytest.mark.xdist_group("site")


def build(source, conf, out):
    """Returns the warnings."""
    # Sphinx makes so many nodes that, at the collector's default threshold, a fifth of its time goes to collections.
    sphinx = "import gc, sys; gc.set_threshold(50_000); from sphinx.cmd.build import main; sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", sphinx, "--quiet", "--conf-dir", conf, source, out]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stderr


def parse(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    out = tmp_path_factory.mktemp("site")
    build(ROOT, ROOT / "docs", out)
    return out


@pytest.fixture(scope="module")
def chapters(site):
    """Each notebook, with its page's folder and its page."""
    paths = {notebook: site / notebook.relative_to(ROOT).with_suffix(".html") for notebook in NOTEBOOKS}
    return [(notebook, path.parent, parse(path)) for notebook, path in paths.items()]


@pytest.fixture(scope="module")
def exercises(chapters):
    headings = [heading for _, _, page in chapters for heading in page.select("h3")]
    return {found[1]: h.parent for h in headings if (found := re.match(r"Exercise (\d+\.\d+)", h.text))}


@pytest.fixture(scope="module")
def reference(site):
    return parse(site / "docs/reference.html")


def test_every_exercise_has_its_answer_folded_under_its_hints(exercises):
    assert exercises.keys() == SOLUTIONS.keys()
    for id, section in exercises.items():
        (answer,) = section.select(":scope > .answer")
        assert answer.find_previous_sibling().summary.text == "Hint 2", id
        assert not answer.details.has_attr("open")
        assert answer.pre.text.strip() == repr(solution(id))
        assert answer.select("pre span[class]"), f"{id} is not highlighted"


def test_every_chapter_links_to_the_syllabus_and_to_its_notebook(site, chapters):
    for notebook, folder, page in chapters:
        syllabus, download = page.select(".chapter-links a")
        assert (folder / syllabus["href"]).resolve() == (site / "chapters/README.html").resolve()
        assert download.has_attr("download")
        assert (folder / download["href"]).read_bytes() == notebook.read_bytes()
        script = (folder / f"{download['href']}.js").read_text(encoding="utf-8")
        arguments = script.removeprefix("saveNotebook(").removesuffix(");\n")
        assert json.loads(f"[{arguments}]") == [notebook.name, notebook.read_text(encoding="utf-8")]


def test_every_chapter_is_offered_for_colab(site, chapters):
    for notebook, folder, page in chapters:
        links = [folder / link["href"] for link in page.select(".colab-links a.download")]
        assert [link.name for link in links] == [notebook.name, "swiglu-course.zip"] * (notebook.parent.name != "xla")
        assert all(link.is_file() for link in links) and all(Path(f"{link}.js").is_file() for link in links[:1])
    syllabus = parse(site / "chapters/README.html")
    assert "not been tried" in syllabus.select_one("#on-colab").text
    assert chapters[0][2].select_one('.colab-links a[href="README.html#on-colab"]')


def test_every_figure_opens_at_full_size(chapters):
    figures = [(page, image) for _, _, page in chapters for image in page.select("article img:not([popover] img)")]
    assert figures
    for page, image in figures:
        (popover,) = page.find_all(id=image.parent["popovertarget"])
        assert popover.img["src"] == image["src"]


def test_every_figure_has_the_alt_text_of_its_output(chapters):
    for notebook, _, page in chapters:
        outputs = [output for cell in nbformat.read(notebook, 4).cells for output in cell.get("outputs", [])]
        saved = [output.metadata["image/png"]["alt"] for output in outputs if "image/png" in output.get("data", {})]
        assert [image["alt"] for image in page.select("article img:not([popover] img)")] == saved


def test_search_leads_from_an_id_to_its_exercise(site, exercises):
    script = (site / "searchindex.js").read_text(encoding="utf-8")
    index = json.loads(script.removeprefix("Search.setIndex(").removesuffix(")"))
    for id, section in exercises.items():
        for query in (id, f"exercise {id}"):
            ((page, anchor, _),) = index["indexentries"][query]
            assert index["docnames"][page].startswith(f"chapters/{id[:2]}") and anchor == section["id"]
    assert "moe" in index["terms"]


def test_the_contents_hold_every_page_of_the_course_once(site):
    links = [link["href"] for link in parse(site / "index.html").select(".sidebar-tree a")]
    for page in [*NOTEBOOKS, *ROOT.glob("chapters/*.md")]:
        assert links.count(page.relative_to(ROOT).with_suffix(".html").as_posix()) == 1


def test_the_reference_explains_every_argument(reference):
    signatures = reference.select("dt.sig")
    assert len(signatures) > 40
    missing = {}
    for signature in signatures:
        arguments = {parameter.select_one(".n").text for parameter in signature.select(".sig-param:has(.n)")}
        fields = signature.find_next_sibling("dd").select(":scope > .field-list strong")
        if unexplained := arguments - {field.text.lstrip("*") for field in fields}:
            missing[signature["id"]] = unexplained
    assert not missing


def test_the_reference_shows_defaults_and_types_as_they_are(reference):
    defaults = reference.find(id="swiglu.course.ladder").select(".default_value")
    assert [default.text for default in defaults] == ["'µs'", "()", "''"]
    assert "Callable[..., Tensor]" in reference.find(id="swiglu.course.ledger").text
    assert "[[...]" not in reference.text


def test_the_site_has_the_version_of_the_package(site):
    assert __version__ in (site / "_static/documentation_options.js").read_text(encoding="utf-8")


def small_book(folder, markdown, answers):
    """Builds one chapter, and returns its page and the warnings."""
    (folder / "chapters/solutions").mkdir(parents=True)
    (folder / "conf.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT / 'docs')!r})\n"
        "extensions = ['myst_nb', 'swiglu_site.chapters']\nroot_doc = 'chapters/README'\nnb_execution_mode = 'off'\n"
    )
    (folder / "chapters/README.md").write_text("# Syllabus\n\n```{toctree}\n01\n```\n")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(f"# One\n\n{markdown}")])
    nbformat.write(notebook, folder / "chapters/01.ipynb")
    for name, code in answers.items():
        (folder / "chapters/solutions" / name).write_text(code)
    warnings = build(folder, folder, folder / "out")
    return parse(folder / "out/chapters/01.html"), warnings


def test_an_answer_stays_text_and_comes_before_the_prose_that_follows(tmp_path):
    code = 'fence = """\n```\n</pre></details><b>bold</b> &amp; $x$\n"""'
    later = "<details><summary>An aside</summary>\n\nMore.\n\n</details>"
    page, warnings = small_book(tmp_path, f"## Exercise 01.1 · A\n\n{HINT}\n\nOnward.\n\n{later}", {"01_1.py": code})
    answer = page.select_one(".answer")
    assert not warnings
    assert code in answer.pre.text and not answer.b
    assert answer.find_next_sibling().text == "Onward."


def test_an_exercise_without_an_answer_or_without_hints_is_a_warning(tmp_path):
    _, warnings = small_book(tmp_path, f"## Exercise 01.1 · A\n\n{HINT}\n\n## Exercise 01.2 · B", {"01_2.py": "x = 1"})
    assert "chapters/solutions/01_1.py is missing" in warnings
    assert "exercise 01.2 has no folded hint" in warnings
