"""The examples, and the Python in the docs, run as they stand."""

import re
import runpy
import subprocess
import sys

import pytest

from tests.helpers import ROOT

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
PRINTS = {
    "branches.py": ["fast: step 19", "30 versions", "ok: True"],
    "delta_coder.py": ["exact: True"],
    "equations.py": ["largest error of W0 - sum(lr * G): below 1e-05", "cosine matrix of 40 x 40", "step 31 is unlike"],
    "federated.py": ["round 20, mean: error 1", "round 20, median: error 0.0", "5 parents", "refused: "],
    "jax_optax.py": ["Adam's count: 20", "steps 0 to 50 follow from each other bit for bit"],
    "lightning_module.py": ["steps 0 to 30 follow from each other bit for bit"],
    "numpy_loop.py": ["steps 0 to 100 follow from each other bit for bit"],
    "train.py": ["loss 0.1"],
    "trainer.py": ["steps 0 to 20 follow from each other bit for bit"],
    "pytorch_loop.py": ["first NaN at step 21, in ['0.weight']", "input feature: 7"],
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert " in code
    exec(compile(code, page, "exec"), {})


def test_the_readmes_first_commands_print_what_it_shows(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    lines = re.search(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1].splitlines()
    for command in (line.split()[1:] for line in lines if line.startswith("$ ")):
        done = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == ("diverge" in command), done.stderr
    shown = [line.removesuffix("...") for line in lines if not line.startswith("$ ")]
    assert [line for line in shown if line not in done.stdout] == []
    assert (tmp_path / "weights.safetensors").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_an_example_prints_what_it_sets_out_to_show(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert [line for line in PRINTS[example.name] if line not in printed] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())
    assert [name for name in named if not (ROOT / name).exists() and not (ROOT / "gradstore" / name).exists()] == []
