import re

import pytest

from tests.support import ROOT, in_child

PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_code_on_a_page_runs(cu, page):
    code = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    printed = in_child(f"ctx = rawcuda.Context()\n{code}")
    assert printed.split("\n")[:-1] == re.findall(r"print\(.*\)  # (.*)", code)
