"""The course's imports run one way, those inside functions included."""

import ast
from pathlib import Path

from swiglu import course

PACKAGE = Path(course.__file__).parent
FILES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
FILES = {name.removesuffix(".__init__"): path for name, path in FILES.items()}
LAYERS = [
    ["alt_text", "cases", "protocol", "sample"],
    ["ptx"],
    ["runtime"],
    ["tracing", "reports"],
    ["profiles"],
    ["grading"],
    ["cute", "pallas"],
    ["startup", "dispatch"],
    ["exercises", "figures"],
    ["upkeep"],
    ["__init__", "__main__"],
]
DEPTH = {room: depth for depth, rooms in enumerate(LAYERS) for room in rooms}


def course_imports(source):
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom))
    return [node for node in nodes if (node.module or "").startswith("swiglu.course")]


def imported_by(module):
    for node in course_imports(FILES[module].read_text(encoding="utf-8")):
        for alias in node.names:
            name = f"{node.module}.{alias.name}".removeprefix("swiglu.course.")
            yield name if name in FILES else name.rpartition(".")[0] or "__init__"


def test_a_room_imports_only_from_earlier_layers():
    for module in FILES:
        for other in imported_by(module):
            room, other_room = module.partition(".")[0], other.partition(".")[0]
            assert room == other_room or DEPTH[other_room] < DEPTH[room], f"{module} imports {other}"
