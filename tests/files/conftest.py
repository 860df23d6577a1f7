import pytest

from gradstore import files


def contents_of(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def assert_comes_back(store, tmp_path_factory):
    """Writes a revision to a new path, checks that it equals the file or folder `original`, and returns that path."""

    def check(revision, original):
        files.get(store, revision, back := tmp_path_factory.mktemp("back") / original.name)
        read = contents_of if original.is_dir() else type(original).read_bytes
        assert read(back) == read(original)
        return back

    return check
