"""A diagram as a Mermaid flowchart, which GitHub and Quarto draw. Mermaid places the nodes."""

import json
import re

from truedag.render.graph.diagram import TEXT_COLOR, Diagram, EdgeStyle, NodeStyle, Shape

_BRACKETS: dict[Shape, tuple[str, str]] = {
    "rounded": ("(", ")"),
    "box": ("[", "]"),
    "hexagon": ("{{", "}}"),
    "ellipse": ("([", "])"),
    "ringed": ("(((", ")))"),
    "funnel": ("[\\", "/]"),
}
_DASHES = {"solid": "", "dashed": ",stroke-dasharray:6 4", "dotted": ",stroke-dasharray:2 4"}


def render_mermaid(diagram: Diagram) -> str:
    """Render the diagram as Mermaid source."""
    body = [
        line
        for i, n in enumerate(diagram.nodes)
        for line in _format_node(f"n{i}", n.label, n.style)
    ]
    body += [_format_link(f"n{a.tail}", f"n{a.head}", a.style, a.label) for a in diagram.arrows]
    links = [arrow.style for arrow in diagram.arrows]
    if diagram.legend:
        body += ['subgraph legend [" "]', "direction TB"]
        for i, style in enumerate(diagram.legend):
            if isinstance(style, NodeStyle):
                body += _format_node(f"key{i}", style.legend_label, style)
            else:
                body.append(
                    _format_link(f'from{i}[" "]', f'key{i}["{style.legend_label}"]', style, "")
                )
                body += [f"style {end}{i} fill:none,stroke:none" for end in ("from", "key")]
                links.append(style)
        body += ["end", "style legend fill:none,stroke:#DDDDDD"]
    for style in dict.fromkeys(links):
        indices = ",".join(str(i) for i, link in enumerate(links) if link == style)
        css = f"stroke:{style.color},stroke-width:{style.width}px{_DASHES[style.line]}"
        body.append(f"linkStyle {indices} {css}")
    # A title takes no character codes and loses whatever looks like a tag, hence the look-alike.
    heading = json.dumps(diagram.title.replace("<", "‹"), ensure_ascii=False)
    title = ["---", f"title: {heading}", "---"] if diagram.title else []
    return "\n".join([*title, "flowchart LR", *(f"    {line}" for line in body), ""])


def _format_node(name: str, label: str, style: NodeStyle) -> list[str]:
    opening, closing = _BRACKETS[style.shape]
    css = f"fill:{style.fill},stroke:{style.stroke},color:{TEXT_COLOR},stroke-width:{style.width}px"
    dashes = _DASHES["dashed" if style.dashed else "solid"]
    return [f"{name}{opening}{_escape_text(label)}{closing}", f"style {name} {css}{dashes}"]


def _format_link(tail: str, head: str, style: EdgeStyle, label: str) -> str:
    arrow = "<" * style.bidirected + ("-->" if style.line == "solid" else "-.->")
    return f"{tail} {arrow}{f'|{_escape_text(label)}|' if label else ''} {head}"


def _escape_text(text: str) -> str:
    """Encode punctuation as character references, since Mermaid parses markup inside quotes."""
    escaped = re.sub(r"[^\w .,\n-]|\b_|_\b", lambda sign: f"#{ord(sign[0])};", text)
    return '"' + (escaped.replace("\n", "<br>") or " ") + '"'
