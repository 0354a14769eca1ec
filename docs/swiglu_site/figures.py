"""Opens a figure at full size when it is clicked, in a popover, which needs no script.

A link to the image would not do, because a phone's browser shrinks a lone image to the width of the screen.
"""

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator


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
    app.add_node(nodes.image, override=True, html=(visit_image, HTML5Translator.depart_image))
    return {"parallel_read_safe": True}
