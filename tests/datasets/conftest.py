import pytest

from tests.datasets.support import write_file


@pytest.fixture
def edge_files(tmp_path, monkeypatch):
    """Change to a directory that has the four-node graph in four id formats."""
    monkeypatch.chdir(tmp_path)
    write_file("zero.csv", "0,1\n1,2\n3,1\n")
    write_file("one.csv", "1,2\n2,3\n4,2\n")
    write_file("gaps.csv", "10,20\n20,30\n40,20\n")
    write_file("names.csv", "a,b\nb,c\nd,b\n")
