import pytest

from rollyard import InputError, Sampling, Yard
from rollyard.engines.registry import make_engines
from rollyard.engines.sglang.in_process import SglangEngine

PLUGIN = """
from rollyard.engines import Engine, Info

class Echo(Engine):
    def __init__(self, target, times=1):
        super().__init__(target)
        self.times = times

    async def start(self):
        return Info(kind="echo")

    async def generate(self, request, out):
        tokens = request.token_ids * self.times
        out.add(tokens, [-1.0] * len(tokens))
        out.finish = "stop"

    async def abort(self, request_id):
        pass
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "echo_engine.py").write_text(PLUGIN)
    (info := tmp_path / "echo_engine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: echo-engine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rollyard.engines]\necho = echo_engine:Echo\n")
    monkeypatch.syspath_prepend(tmp_path)


def test_another_package_adds_a_back_end_by_entry_point(plugin, model):
    for choice in ({"engines": ["echo://one"]}, {"model": model, "backend": "echo"}):
        with Yard(**choice, engine_options={"times": 2}) as yard:
            assert yard.generate([[4, 5]]).samples[0].segments[0].response_ids.tolist() == [4, 5, 4, 5]


def test_a_back_end_that_overruns_the_budget_is_not_believed(plugin):
    with Yard(["echo://one"]) as yard:
        (sample,) = yard.generate([[4, 5]], sampling=Sampling(max_tokens=1))
    assert "sent 2 tokens when 1 were asked for" in sample.error and not sample.generated_tokens


def test_an_unknown_back_end_or_option_lists_what_there_is(plugin):
    with pytest.raises(InputError, match="local, vllm, sglang, echo"):
        make_engines([], "m", "nope", {})
    with pytest.raises(InputError, match="colour"):
        make_engines([], "m", "echo", {"colour": 1})


def test_sglang_async_is_an_old_name_for_sglang():
    with pytest.warns(DeprecationWarning, match="sglang_async is deprecated"):
        (engine,) = make_engines([], "m", "sglang_async", {})
    assert isinstance(engine, SglangEngine)
