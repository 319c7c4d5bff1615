import pytest

from fake import rows
from rollyard import Sampling, SetupError, Yard
from rollyard.engines import Load
from rollyard.fleet.health import StallDetector, Timeouts


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"model": "org/other"}, "serves org/other"),
        ({"weights": "7"}, "has the weights '7'"),
        ({"bias": 0.5}, "weights differ"),
    ],
)
def test_replicas_that_differ_are_refused_before_any_work(fake, difference, message):
    one, other = fake(), fake("sglang", **difference)
    with pytest.raises(SetupError, match=message) as refusal:
        Yard([one.url, other.url])
    assert one.url in str(refusal.value) and other.url in str(refusal.value) and not one.calls


@pytest.mark.parametrize("name", ["/data/Tiny/", "/cache/hub/models--org--tiny/snapshots/0a1b"])
def test_one_model_may_go_by_several_names(fake, name):
    with Yard([fake().url, fake(model=name, bias=0.02).url]) as yard:
        assert yard.generate(rows(1)).samples[0].error is None


def test_logprobs_that_ignore_the_temperature_matter_only_when_it_is_not_1(fake, caplog):
    good, raw = fake(), fake(raw_logprobs=True)
    with Yard([good.url, raw.url]) as yard:
        with pytest.raises(SetupError, match=f"{raw.url}.*--logprobs-mode processed_logprobs"):
            yard.generate(rows(1), sampling=Sampling(temperature=0.6))
        assert not good.calls and not raw.calls
        settings = [{}, {"temperature": 0.6}, {"temperature": 0}, {"top_p": 0.9}]
        batch = yard.generate([row | {"sampling": each} for row, each in zip(rows(4), settings, strict=True)])
    assert [sample.error is None for sample in batch] == [True, False, True, True]
    assert "ignore temperature, top-p" in caplog.text


def test_probes_can_be_turned_off(fake):
    replicas = [fake(raw_logprobs=True), fake(bias=1.0)]
    with Yard([replica.url for replica in replicas], probe=False) as yard:
        yard.generate(rows(2), sampling=Sampling(temperature=0.6))
    assert sum(len(replica.all_calls) for replica in replicas) == 2


def test_a_pool_that_is_not_there_is_named(fake):
    replica = fake()
    replica.kill()
    with pytest.raises(SetupError, match=f"{replica.url} cannot be reached"):
        Yard([replica.url])


def test_the_stall_limit_grows_with_the_usual_step_and_with_silences_that_ended_well():
    stalls = StallDetector(Timeouts(), now=0)
    assert (stalls.limit_s(None), stalls.limit_s(0.02), stalls.limit_s(2)) == (600, 15, 200)
    stalls.record_tokens(1, tokens_per_request=50)
    assert stalls.limit_s(2) == 15
    stalls.record_tokens(11, tokens_per_request=500)
    assert stalls.limit_s(None) == 40


def test_only_moving_counters_or_a_pause_end_a_silence():
    stalls = StallDetector(Timeouts(), now=0)
    for now, load in enumerate([Load(tokens=5), Load(tokens=5), Load()]):
        stalls.record_load(now, load)
    assert stalls.silence_s(10) == 10
    assert (
        not stalls.record_load(11, Load(tokens=5))
        and stalls.record_load(12, Load(tokens=6))
        and stalls.silence_s(13) == 1
    )
    assert stalls.record_load(20, Load(paused=True)) and stalls.silence_s(20) == 0
