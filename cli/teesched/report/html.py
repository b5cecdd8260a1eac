"""What every HTML page has: it loads nothing and runs nothing."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape

ACCENT = "#1f62b5"
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = f"""
body {{ font: 15px/1.5 system-ui, sans-serif; color: #202124; background: #fff;
       max-width: 70rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }}
h2 {{ margin-top: 2.5rem; border-bottom: 1px solid #dadce0 }}
a {{ color: {ACCENT} }}
dl {{ display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: 0 1rem }}
dt {{ color: #5f6368 }} dd {{ margin: 0 }}
.table {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ padding: .15rem .7rem; border-bottom: 1px solid #e8eaed }}
th {{ vertical-align: bottom }} tr > :first-child {{ padding-left: 0 }}
.note {{ background: #fef7e0; padding: .5rem .8rem }}
"""


def document(title: str, style: str, parts: Iterable[str]) -> str:
    """`parts` are HTML already."""
    return "\n".join([
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        f"<title>{escape(title)}</title><style>{STYLE}{style}</style></head><body>",
        f"<h1>{escape(title)}</h1>",
        *parts,
        "</body></html>\n",
    ])  # fmt: skip


def facts(texts: Mapping[str, str]) -> str:
    items = (f"<dt>{escape(term)}</dt><dd>{escape(text)}</dd>" for term, text in texts.items())
    return f"<dl>{''.join(items)}</dl>"


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Cells are HTML already."""
    head = "".join(f'<th scope="col">{text}</th>' for text in heads)
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="table"><table><thead><tr>{head}</tr></thead>\n{body}</table></div>'


def section(title: str, items: Iterable[str]) -> str:
    """A heading and a list. `items` are HTML already."""
    return f"<h2>{title}</h2>\n<ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>"


def sentence(text: str) -> str:
    """Return a message of the terminal as a page has it."""
    return escape(f"{text[0].upper()}{text[1:]}.")


def image(svg: bytes, alt: str) -> str:
    """`alt` is HTML already."""
    return f'<img alt="{alt}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
