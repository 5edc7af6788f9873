import runpy
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_the_demo_answers_in_every_mode(capsys):
    runpy.run_path(str(DEMO))["main"](["--max-new-tokens", "40", "Get the weather in Paris, in celsius."])
    sections = dict(section.split("\n", 1) for section in capsys.readouterr().out.split("\n\n")[2:])
    modes = [title.partition("(")[0] for title in sections]
    assert modes == ["no mask", "auto", "required", "specified", "none"]
    assert sections["required(max_calls=1)"].startswith("  call: get_weather({")
    assert sections["specified('browser_*', max_calls=1)"].startswith("  call: browser_")
    assert "call:" not in sections["none()"]
