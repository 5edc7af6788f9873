"""docs/steering.md on its real model, with the block that `make test` only compiles."""

from test_docs import ROOT, blocks


def test_granite_is_steered_as_the_page_says():
    page = {}
    for _, code in blocks(ROOT / "docs" / "steering.md"):
        exec(code, page)
    (call,) = page["reply"].refused
    assert call.arguments["amount"] <= 100 and call.steering < 0.5 < page["entry"].share
