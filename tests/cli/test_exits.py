import pytest

from gpu_iforest.cli.console import plain_failures


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't start new thread")])
def test_a_lack_of_memory_is_named(error, capsys):
    with pytest.raises(SystemExit, match="1"), plain_failures():
        raise error
    assert "out of memory" in capsys.readouterr().err


def test_a_bug_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="changed size"), plain_failures():
        raise RuntimeError("dictionary changed size during iteration")
