from gradstore import tensorlogic
from tests.helpers import python


def test_every_export_is_there_and_none_is_imported_before_it_is_used():
    assert [getattr(tensorlogic, name).__name__ for name in dir(tensorlogic)] == sorted(tensorlogic.__all__)
    loaded = python("import sys, gradstore.cli.log; print(*sys.modules)").split()
    heavy = ("plotly", "gradstore.report", "gradstore.recording", "gradstore.analysis")
    assert [name for name in loaded if name.startswith(heavy)] == []
