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


SET_UP, *MISTAKES = (ROOT / "docs/what-went-wrong.md").read_text().split("\n## ")


@pytest.mark.parametrize("section", MISTAKES, ids=lambda section: section.partition("\n")[0])
def test_a_classic_mistake_gets_the_message_shown(cu, section):
    [set_up], [code, message] = (
        re.findall(r"```\w+\n(.*?)```", text, re.DOTALL) for text in (SET_UP, section)
    )
    script = f"""
        exec({set_up!r})
        try:
            exec(compile({code!r}, "mistake.py", "exec"))
        except rawcuda.Error as error:
            print(f"{{type(error).__name__}}: {{error}}")
    """
    marked = re.search(r"\(debug(.*)\)\n", section)
    printed = in_child(script, RAWCUDA_DEBUG=f"leak_report=0{marked[1]}" if marked else "")
    pattern = ".*".join(re.escape(part.strip()) for part in " ".join(message.split()).split("…"))
    assert re.fullmatch(pattern, " ".join(printed.split())), printed
