"""What `patch` returns."""

import re
from dataclasses import dataclass, field
from typing import NoReturn


@dataclass(repr=False)
class Report:
    """What `patch` did, by each module's name in the model. It prints with one line for each kind of module.

    Attributes:
        patched: The modules that were patched, each with its activation and how much of it is fused.
        left: The gated MLPs and experts that were left as they are, each with the reason.
    """

    patched: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("swiglu.patch changes the model in place and returns a report: call the model itself")

    def __repr__(self) -> str:
        lines = [f"Patched {len(self.patched)} of {len(self.patched) + len(self.left)} gated MLPs."]
        for verb, modules in (("patched", self.patched), ("left", self.left)):
            kinds: dict[tuple[str, str], list[str]] = {}
            for name, text in modules.items():
                kinds.setdefault((re.sub(r"\b\d+\b", "*", name), text), []).append(name)
            for (pattern, text), names in kinds.items():
                where = f"{len(names)} × {pattern}" if len(names) > 1 else names[0] or "the module"
                lines.append(f"  {verb} {where}: {text}")
        return "\n".join(lines)
