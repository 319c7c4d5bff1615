import numpy as np
import pytest

from rollyard.schedule.lengths import LengthPredictor


def test_lengths_are_not_dragged_down_by_the_samples_that_finish_first():
    rng, predictor = np.random.default_rng(0), LengthPredictor()
    distribution = predictor.distribution(4000, single_turn=True)
    true = np.exp(np.log(3000) + rng.normal(0, 0.6, (200, 1)) + rng.normal(0, 0.4, (200, 8)))
    groups = [predictor.open_group(key, distribution) for key in range(200)]
    for key, sample in zip(*np.nonzero(true < 2000), strict=True):
        groups[key].record(true[key, sample], truncated=False)
    running = [(groups[key], 2000) for key in np.nonzero(true >= 2000)[0]]
    for _ in range(10):
        predictor.update(groups, running)
    assert np.exp(distribution.mean) == pytest.approx(3000, rel=0.15)
    assert np.corrcoef([group.mean for group in groups], np.log(true).mean(1))[0, 1] > 0.8
