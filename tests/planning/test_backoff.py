"""The ceiling follows what has failed and what has run."""

import math

import pytest

from slicewise.planning.backoff import Backoff


def run(backoff, batches, wanted, fits, by_meter=False):
    """The size that each batch ran with, and the number of failures."""
    sizes, failures = [], 0
    for _ in range(batches):
        backoff.count_batch()
        while (size := min(wanted, backoff.ceiling)) > fits:
            backoff.failed(size, by_meter)
            failures += 1
        backoff.passed(size)
        sizes.append(size)
    return sizes, failures


def test_after_a_shortage_it_closes_in_on_what_fits_and_is_lifted_when_that_has_passed():
    backoff = Backoff()
    assert 0.9 * 35 <= run(backoff, 7, wanted=100, fits=35)[0][-1] <= 35
    assert run(backoff, 12, wanted=100, fits=100)[0][-1] == 100
    assert backoff.ceiling == math.inf


@pytest.mark.parametrize(("fits", "most_failures", "least"), [(95, 1, 85), (10, 5, 5)])
def test_what_the_meter_has_stopped_is_not_tried_again(fits, most_failures, least):
    sizes, failures = run(Backoff(), 400, wanted=100, fits=fits, by_meter=True)
    assert len(set(sizes)) == 1
    assert least <= sizes[0] <= fits
    assert failures <= most_failures


def test_a_size_is_ruled_out_by_two_shortages_and_only_by_those_of_this_batch_in_the_end():
    backoff = Backoff()
    backoff.failed(4, by_meter=False)
    assert not backoff.rules_out(4)
    backoff.failed(4, by_meter=False)
    backoff.forget_earlier_batches()
    assert backoff.rules_out(4)
    assert not backoff.rules_out(3)
    backoff.count_batch()
    backoff.forget_earlier_batches()
    assert not backoff.rules_out(4)
