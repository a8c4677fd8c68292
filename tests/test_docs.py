"""The docs' `sh`, `python` and `yaml` blocks run. A `text` block needs something from outside."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphs
from conftest import HAS_GPU, cli
from trtflow.cli import dispatch
from trtflow.entry.reference import markdown

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(
        r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_examples(page, made_store):
    """The README's run in new processes, as a user's would. The others share this one, for speed."""
    is_readme = page.name == "README.md"
    if not is_readme:
        made_store("outputs/mlflow.db")
    graphs.dense("model.onnx")
    np.savez("samples.npz", x=graphs.noise(32, 32))
    for language, text in blocks(page):
        commands = []
        if language == "sh":
            commands = [shlex.split(line, comments=True)[3:] for line in text.splitlines()]
        elif text.startswith("# @package"):
            Path("conf/experiment").mkdir(parents=True)
            Path("conf/experiment/small.yaml").write_text(text)
        elif name := re.match(r"# (\w+\.py)", text):
            Path(name[1]).write_text(text)
        elif language == "yaml":
            Path("block.yaml").write_text(text)
            commands = [
                [
                    f"{'pipeline' if 'extends' in text else 'config'}=block.yaml",
                    "tracking.enabled=false",
                ]
            ]
        else:
            runnable = text if HAS_GPU else text.replace("run([", 'run(["backend=onnxruntime", ')
            if is_readme:
                subprocess.run([sys.executable, "-c", runnable], check=True)
            else:
                exec(runnable, {})
        for words in commands:
            if is_readme:
                done = cli(*words)
                assert done.returncode == 0, (words, done.stderr)
            else:
                dispatch(words)


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text() == markdown() + "\n"


def test_links_lead_somewhere():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\(([\w./]+)[#)]", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []


@pytest.mark.slow
def test_installed_from_a_wheel_it_runs_from_any_folder():
    pytest.importorskip("uv")
    install = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--python",
        sys.executable,
    ]
    subprocess.run([*install, "--target", "site", ROOT], check=True)
    script = """
import sys
sys.path[:] = ["site", *(path for path in sys.path if path != sys.argv[1])]
import trtflow
assert "site" in trtflow.__file__ and trtflow.sweep(["pipeline=build", "seed=0,1", "tracking.enabled=false"]).ok
"""
    assert subprocess.run([sys.executable, "-c", script, ROOT]).returncode == 0
