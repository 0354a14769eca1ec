"""Gives a figure its alt text, and opens it at full size when it is clicked, in a popover, which needs no script.

A link to the image would not do, because a phone's browser shrinks a lone image to the width of the screen.
"""

import base64
import hashlib
from pathlib import Path

import nbformat
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.transforms import SphinxTransform
from sphinx.writers.html5 import HTML5Translator


class AltText(SphinxTransform):
    """MyST-NB drops the alt text of an output. It names each image by its digest, which leads back to the output."""

    default_priority = 500

    def apply(self, **kwargs: object) -> None:
        path = Path(self.env.doc2path(self.env.docname))
        if path.suffix != ".ipynb":
            return
        texts = {
            hashlib.sha256(base64.b64decode(output.data["image/png"])).hexdigest(): text
            for cell in nbformat.read(path, 4).cells
            for output in cell.get("outputs", [])
            if (text := output.get("metadata", {}).get("image/png", {}).get("alt"))
        }
        for image in self.document.findall(nodes.image):
            if text := texts.get(Path(image["uri"]).stem):
                image["alt"] = text


def visit_image(writer: HTML5Translator, node: nodes.image) -> None:
    start = len(writer.body)
    type(writer).visit_image(writer, node)
    if isinstance(node.parent, nodes.reference):
        return
    in_page = "".join(writer.body[start:]).strip()
    full_size = writer.emptytag({}, "img", "", src=node["uri"], alt="")
    id = f"full-size-{start}"
    writer.body[start:] = [
        f'<button class="figure" popovertarget="{id}" title="Open at full size">{in_page}</button>',
        f'<span class="full-size" id="{id}" popover>',
        f'<button popovertarget="{id}" popovertargetaction="hide" title="Close">{full_size}</button></span>',
    ]


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_transform(AltText)
    app.add_node(nodes.image, override=True, html=(visit_image, HTML5Translator.depart_image))
    return {"parallel_read_safe": True}
