import base64
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_stands_alone_and_keeps_names_as_text(site, timings, teesched):
    name = "<script>alert(1)</script> $x^$"
    first = teesched("train", timings(cost_s=9e-6, families=3), "--promote", "--json")["version"]
    path = timings()
    path.write_text(path.read_text().replace(",program0,", f",{name},"))
    teesched("train", path)
    page = Page(teesched("report", "latest").strip())

    assert "script" not in page.tags
    assert {name, first, "Error by family", "Slowdown against threads"} <= set(page.texts)
    assert any("protects nothing" in text for text in page.texts)
    charts = [link for link in page.links if not link.startswith("#")]
    assert len(charts) == 6
    for chart in charts:
        kind, _, data = chart.partition(",")
        assert kind == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(data)).tag.endswith("svg")
