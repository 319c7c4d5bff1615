import pytest

from rollyard.engines import Failed, Refused, Unavailable
from rollyard.engines.wire import check_version, engine_errors


@pytest.mark.parametrize("version", ["0.32", "0.32.0rc1", "0.33.1.dev12+g1a2b3c4.d20260101", "0.35.9+cpu", "v0.35.0"])
def test_dev_and_local_versions_count_as_their_release(version):
    assert check_version("vLLM", version, "0.32", "0.35") == []


@pytest.mark.parametrize("version", ["0.31.9", "0.4", "0.36.0.dev1", "1", "dev", "", None, 33])
def test_any_other_version_gets_a_warning_and_no_exception(version):
    (finding,) = check_version("vLLM", version, "0.32", "0.35")
    assert finding.level == "warning" and "is not supported; vLLM 0.32 to 0.35 is" in finding.text


@pytest.mark.parametrize(
    ("raised", "expected", "message"),
    [
        (ValueError("too long"), Refused, "^refused the request: too long$"),
        (RuntimeError("out of memory"), Failed, "^failed with RuntimeError: out of memory$"),
        (RuntimeError(), Failed, "^failed with OSError: the cause$"),
        (Unavailable("is paused"), Unavailable, "^is paused$"),
    ],
)
def test_an_in_process_engines_exception_becomes_an_engine_error(raised, expected, message):
    with pytest.raises(expected, match=message), engine_errors(refusals=(ValueError,)):
        raise raised from OSError("the cause")
