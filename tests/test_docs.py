import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_library_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL):
        exec(example, names)
        assert names["out"].isfinite().all()
    assert names["out"].dim() == 4


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
