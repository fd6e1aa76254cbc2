"""The code of each guide in docs/guides runs, in order, in an empty folder.

    ```python, ```sh       is run; a guide's Python blocks share their variables
    ```sh needs=gpu        is run only with a GPU; `needs=ffm-train` asks for that program
    ```text                directly below a block, shows what the block prints
    ![...](../images/x.png)   is a picture that the guide's code saves as x.png

`python -m tests.test_guides [GUIDE ...]` runs the guides and renews their output and pictures.
"""

import io
import os
import re
import shutil
import subprocess
import sys
from ast import literal_eval
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import matplotlib
import pytest
from matplotlib import pyplot
from sklearn.metrics import log_loss

from tests.conftest import has_gpu

DOCS = Path(__file__).resolve().parents[1] / "docs"
GUIDES = sorted((DOCS / "guides").glob("*.md"))
BLOCK = re.compile(
    r"^```(?P<language>python|sh)(?: needs=(?P<needs>\S+))?\n(?P<code>.*?)^```\n"
    r"(?:```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
PICTURE = re.compile(r"\]\(\.\./images/([\w-]+\.png)\)")


def is_available(needs):
    return has_gpu() if needs == "gpu" else needs is None or shutil.which(needs) is not None


def run_shell(code):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(DOCS.parent)}
    command = ["bash", "-e", "-o", "pipefail", "-c", code]
    return subprocess.check_output(command, text=True, env=environment)


def run_python(code, variables, guide, line):
    with redirect_stdout(io.StringIO()) as output:
        # The blank lines make a traceback name the guide's own line.
        exec(compile("\n" * line + code, guide, "exec"), variables)
    pyplot.close("all")
    return output.getvalue()


def run_guide(guide, folder):
    """Each block that could run, with what it printed."""
    text, variables, results = guide.read_text(encoding="utf-8"), {}, []
    matplotlib.use("agg")
    with chdir(folder), patch.dict(os.environ, MLFLOW_DISABLE_TELEMETRY="true"):
        for block in BLOCK.finditer(text):
            if not is_available(block["needs"]):
                continue
            if block["language"] == "sh":
                output = run_shell(block["code"])
            else:
                line = text.count("\n", 0, block.start("code"))
                output = run_python(block["code"], variables, guide, line)
            results.append((block, output))
    return results


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_runs_and_draws_its_pictures(guide, tmp_path):
    text = guide.read_text(encoding="utf-8")
    n_fences = len(re.findall(r"^ *``` *(?:py|sh|bash)", text, re.MULTILINE))
    assert len(BLOCK.findall(text)) == n_fences, "a block is marked so that it would never run"

    for block, output in run_guide(guide, tmp_path):
        assert output or not block["output"], f"nothing was printed by:\n{block['code']}"
    for name in PICTURE.findall(text):
        assert (tmp_path / name).is_file(), f"the guide's code does not save {name}"
        assert (DOCS / "images" / name).is_file(), "run python -m tests.test_guides"


def test_the_readmes_example_beats_a_constant_on_later_rows(tmp_path):
    readme, variables = DOCS.parent / "README.md", {}
    blocks = BLOCK.finditer(readme.read_text(encoding="utf-8"))
    (code,) = (block["code"] for block in blocks if block["language"] == "python")
    with chdir(tmp_path):
        measures, probability = map(
            literal_eval, run_python(code, variables, readme, 0).splitlines()
        )
    past, later = (variables[name]["late"].to_numpy() for name in ("past", "later"))
    assert measures["log_loss"] < log_loss(later, [past.mean()] * len(later))
    assert 0 < probability < 1


def renew(guide):
    text = guide.read_text(encoding="utf-8")
    with TemporaryDirectory() as folder:
        for block, output in reversed(run_guide(guide, folder)):
            if block["output"] is not None:
                start, end = block.span("output")
                text = text[:start] + output + text[end:]
        for name in PICTURE.findall(text):
            shutil.copy(Path(folder, name), DOCS / "images")
    guide.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    for each in sys.argv[1:] or GUIDES:
        renew(Path(each).resolve())
