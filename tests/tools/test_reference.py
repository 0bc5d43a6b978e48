from tools import reference


def test_the_page_is_not_stale():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.render(), "run python -m tools.reference"


def test_the_page_has_no_addresses_and_no_code_for_the_docs_test_to_run():
    page = reference.render()
    assert " at 0x" not in page
    assert "```python" not in page
