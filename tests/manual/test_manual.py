"""Every example, and the Python blocks of every page, each run as a script in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.manual

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def program(page):
    """The page with all but its Python blanked, so that tracebacks give the page's line numbers."""
    text, code = page.read_text(), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n"))
        code += re.sub(f"(?m)^{block[1]}", "", block[2])
    return code


def run(script, folder):
    environment = os.environ | {"MPLBACKEND": "Agg"}
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_prints_its_results_and_saves_its_picture(example, tmp_path):
    done = run(example, tmp_path)
    assert done.stdout.strip()
    assert "Warning" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == [f"{example.stem}.png"]
    assert f"`{example.name}`" in (ROOT / "docs" / "examples.md").read_text()


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda p: p.name)
def test_a_pages_code_runs(page, tmp_path):
    script = tmp_path / f"{page.stem}.md.py"
    script.write_text(program(page))
    run(script, tmp_path)
