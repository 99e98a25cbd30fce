"""What Jupyter shows for a model."""

from truedag.render.document import Image, render_fragment
from truedag.render.equations import build_equation_blocks
from truedag.render.tables import Page
from truedag.spec.model import Spec
from truedag.spec.serialization import to_plain_document


def render_model_html(spec: Spec, svg: str) -> str:
    """Render the title, the graph `svg` and the equations of `spec` as an HTML fragment."""
    heading = Page(spec.title or "Model", f"{spec.n:,} rows", [" ".join(spec.description.split())])
    return render_fragment(
        heading,
        [Image(svg.encode(), "The causal graph"), *build_equation_blocks(to_plain_document(spec))],
    )
