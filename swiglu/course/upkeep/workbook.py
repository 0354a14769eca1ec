"""The reader's own copy of the chapters, which git ignores and which no test or other command writes to."""

import hashlib
import json
from pathlib import Path

MANIFEST = ".copied.json"  # For each file, the digest of the version that was last brought over.
EARLIER = "earlier"  # A notebook that is replaced moves to this folder.


def update(chapters: Path, workbook: Path) -> list[str]:
    """Copy what is new in `chapters`, and lose nothing that is in `workbook`. Returns what the reader should know."""
    manifest = workbook / MANIFEST
    copied: dict[str, str] = json.loads(manifest.read_bytes()) if manifest.exists() else {}
    news = []
    for source in sorted(chapters.rglob("*")):
        name = source.relative_to(chapters)
        if source.is_file() and not any(part.startswith((".", "__")) for part in name.parts):
            content = source.read_bytes()
            news += _bring_over(content, workbook / name, copied.get(name.as_posix()))
            copied[name.as_posix()] = _digest(content)
    _write(manifest, json.dumps(copied, indent=1).encode())
    return news


def _bring_over(content: bytes, target: Path, last_copied: str | None) -> list[str]:
    if not target.exists():
        _write(target, content)
        return []
    old, new = target.read_bytes(), _digest(content)
    if new in (last_copied, _digest(old)):
        return []
    if _digest(old) != last_copied:
        beside = target.with_stem(f"{target.stem}.new-{new}")
        if not beside.exists():
            _write(beside, content)
        return [f"{target} has your changes, and stays as it is. Its new version is {beside.name}."]
    news = []
    if target.suffix == ".ipynb":  # It may hold answers that were written in the chapters' folder, before the copy.
        kept = target.parent / EARLIER / f"{target.stem}.{last_copied}.ipynb"
        _write(kept, old)
        news.append(f"{target} is updated. The one before is {kept}.")
    _write(target, content)
    return news


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _write(path: Path, content: bytes) -> None:
    """An interrupt leaves the old file or the new one, and never a part of either."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.unfinished")
    unfinished.write_bytes(content)
    unfinished.replace(path)
