from collections import namedtuple

import pytest

from gradstore.cli import main

Result = namedtuple("Result", "status out err")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRADSTORE", raising=False)

    def call(line):
        with pytest.raises(SystemExit) as exit_:
            main(line.split())
        return Result(exit_.value.code, *capsys.readouterr())

    return call
