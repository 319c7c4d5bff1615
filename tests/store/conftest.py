import pytest

from fake import rows
from rollyard import Sampling, Yard


@pytest.fixture
def batch(fake):
    odd = {"when": object, "nan": float("nan"), "é": b"\xff", "big": 2**70}
    with Yard([fake(has_experts=True).url]) as yard:
        return yard.generate([*rows(2), {"prompt": []}, rows(1)[0] | odd], n=2, sampling=Sampling(routed_experts=True))
