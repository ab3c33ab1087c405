import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_library_example_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(example, names)
    assert names["out"].isfinite().all()


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
