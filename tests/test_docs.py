"""The manual's examples run, its quoted messages are the real ones, and its links lead somewhere."""

import re

import pytest

from rawcuda import cli
from tests.support import ROOT, in_child, needs_package, only_cpu

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def pattern_of(quotation):
    """Match the quoted message, in which … stands for any text, once its white space is collapsed."""
    return ".*".join(re.escape(part.strip()) for part in " ".join(quotation.split()).split("…"))


def runnable_pages():
    for page in PAGES:
        if code := "".join(blocks("python", page.read_text())):
            marks = [needs_package("cuda-bindings")] if ".compile(" in code else []
            yield pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize("page", list(runnable_pages()))
def test_the_code_on_a_page_runs(cu, page):
    code = "".join(blocks("python", page.read_text()))
    printed = in_child(f"ctx = rawcuda.Context()\n{code}")
    assert printed.split("\n")[:-1] == re.findall(r"print\(.*\)  # (.*)", code)


SET_UP, *MISTAKES = (ROOT / "docs/what-went-wrong.md").read_text().split("\n## ")


@pytest.mark.parametrize("section", MISTAKES, ids=lambda section: section.partition("\n")[0])
def test_a_classic_mistake_gets_the_message_shown(cu, section):
    [set_up], [code, message] = blocks("py", SET_UP), blocks(r"\w+", section)
    script = f"""
        exec({set_up!r})
        try:
            exec(compile({code!r}, "mistake.py", "exec"))
        except rawcuda.Error as error:
            print(f"{{type(error).__name__}}: {{error}}")
    """
    marked = re.search(r"\(debug(.*)\)\n", section)
    printed = in_child(script, RAWCUDA_DEBUG=f"leak_report=0{marked[1]}" if marked else "")
    assert re.fullmatch(pattern_of(message), " ".join(printed.split())), printed


@only_cpu
@needs_package("cuda-bindings")
@pytest.mark.parametrize("title", ["Debugging a kernel", "Trying out an idea"])
def test_a_job_of_the_tutorial_runs_alone_and_gets_the_errors_shown(cu, title):
    introduction, *jobs = (ROOT / "docs/tutorial.md").read_text().split("\n## ")
    [job] = [job for job in jobs if job.startswith(title)]
    code = "".join(blocks("python", introduction + job))
    printed = in_child(re.sub(r"print\(.*error.*", 'print("error:", *str(error).split())', code))
    errors = re.findall("^error: (.*)", printed, re.MULTILINE)
    assert errors
    for quotation, error in zip(blocks("text", job), errors, strict=True):
        assert re.fullmatch(pattern_of(quotation), error), error


def test_the_command_line_page_agrees_with_the_help(capsys):
    def help_of(command):
        with pytest.raises(SystemExit):
            cli.main([*command.split(), "--help"])
        return capsys.readouterr().out

    def subcommands(command):
        return re.findall(r"^    (\w+) ", help_of(command), re.MULTILINE)

    def options_in(text):
        return set(re.findall(r"--\w[\w-]*", text))

    page = (ROOT / "docs/command-line.md").read_text()
    assert set(re.findall(r"^\| `rawcuda (\w+)", page, re.MULTILINE)) == set(subcommands(""))
    assert options_in(page) == options_in(help_of("") + help_of("run"))
    commands = [*subcommands(""), *(f"keep {action}" for action in subcommands("keep"))]
    options = {command: options_in(help_of(command)) for command in commands}
    for option in ("--driver", "--device", "--json"):
        [listed] = re.findall(rf"^\| `{option}[^|]*\|([^|]*)", page, re.MULTILINE)
        assert set(re.findall("`(.*?)`", listed)) == {name for name in commands if option in options[name]}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links_of(page):
    """Return the file and the anchor of each of the page's links into this repository."""
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def anchors_of(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_resolves(page):
    broken = [
        (target.name, anchor)
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_every_page_is_at_most_two_links_from_the_readme():
    listed = {target for target, _ in links_of(ROOT / "README.md") if target.suffix == ".md"}
    reached = listed | {target for page in listed for target, _ in links_of(page)}
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} - reached == set()
