import base64
import io
import xml.etree.ElementTree as tree
from html.parser import HTMLParser

import numpy as np
import PIL.Image
import pytest

import flowlayers as fl


class Page(HTMLParser):
    """A report as a tree. An element that is left open, or closed out of turn, fails the test."""

    def __init__(self, path):
        super().__init__()
        self._builder = tree.TreeBuilder()
        self.feed(path.read_text("utf-8"))
        self.root = self._builder.close()

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag in ("img", "meta"):
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def __getitem__(self, name):
        return self.root.find(".//header" if name == "header" else f".//section[@id='{name}']")

    def text(self, name):
        return " ".join(self[name].itertext())

    def rows(self, name):
        return [["".join(cell.itertext()) for cell in row] for row in self[name].findall(".//tbody/tr")]

    def pictures(self, name):
        files = (base64.b64decode(image.get("src").partition(",")[2]) for image in self[name].iter("img"))
        return [np.asarray(PIL.Image.open(io.BytesIO(file))) for file in files]

    @property
    def omitted(self):
        return {each.get("id"): each.find("p").text for each in self.root.findall(".//section[@class='omitted']")}


@pytest.fixture(scope="session")
def page_of():
    return lambda run: Page(fl.report.write(run))
