"""What is dropped from any leaf is padding."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from slicewise import MicroBatch
from slicewise.batch.layout import Layout
from slicewise.batch.trim import Padding
from tests.support import Net, fit_both

LENGTH, SOURCE, TARGET = 16, [16, 9, 5, 4], [7, 16, 11, 3]


def under(lengths):
    return torch.arange(LENGTH) < torch.tensor(lengths)[:, None]


def tokens(lengths, pad):
    return (torch.arange(4 * LENGTH).view(4, LENGTH) + 2).masked_fill(~under(lengths), pad)


def padding(left=False, **leaves):
    batch = {"mask": under(SOURCE).long(), **leaves}
    return Padding(Layout().read({k: v.flip(1) if left else v for k, v in batch.items()}), "mask")


def kept(found):
    return [found.take([i]).batch["mask"].shape[1] for i in range(4)]


PADDED = {
    "ignored labels": lambda lengths: tokens(lengths, -100),
    "pad id 0": lambda lengths: tokens(lengths, 0),
    "pad id 1": lambda lengths: tokens(lengths, 1),
    "mask": under,
    "float mask": lambda lengths: under(lengths).float(),
    "features": lambda lengths: torch.randn(4, LENGTH, 3) * under(lengths)[..., None],
    "features padded with NaN": lambda lengths: torch.randn(4, LENGTH).masked_fill(~under(lengths), torch.nan),
}


@pytest.mark.parametrize("name", PADDED)
@pytest.mark.parametrize("left", [False, True])
def test_a_leaf_keeps_lengths_of_its_own(name, left):
    # Left padding keeps one position, for steps that shift their targets.
    assert kept(padding(left, leaf=PADDED[name](SOURCE))) == [16, 9 + left, 5 + left, 4 + left]
    assert kept(padding(left, leaf=PADDED[name](TARGET))) == [16, 16, 11 + left, 4 + left]


def test_arrays_and_other_axes():
    assert kept(padding(leaf=tokens(TARGET, 0).numpy())) == [16, 16, 11, 4]
    assert kept(padding(leaf=PADDED["features"](TARGET).transpose(1, 2))) == [16, 16, 11, 4]


def test_a_target_mask_is_zero_on_padding_even_if_most_targets_are_full():
    assert kept(padding(leaf=under([16, 16, 16, 6]))) == [16, 16, 16, 6]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(LENGTH).expand(4, -1),
        lambda: under(SOURCE).cumsum(1),
        lambda: torch.zeros(4, LENGTH, dtype=torch.long),
        lambda: torch.randn(4, LENGTH, 3),
        lambda: ~under(SOURCE),
        lambda: np.full((4, LENGTH), "word"),
    ],
    ids=["positions", "counted positions", "token types", "noise", "inverted mask", "words"],
)
def test_leaves_without_lengths_of_their_own_follow_the_mask(make):
    assert kept(padding(leaf=make())) == SOURCE


@pytest.mark.parametrize("kind", [torch.tensor, list])
def test_lengths_given_as_numbers_protect_a_leaf_without_a_pad_value(kind):
    assert kept(padding(leaf=torch.randn(4, LENGTH, 3), lengths=kind(TARGET))) == [16, 16, 11, 4]


def test_labels_that_lose_their_padding_call_for_another_check():
    usual, other, full = (padding(labels=tokens(lengths, -100)).pad_values for lengths in (SOURCE, TARGET, [16] * 4))
    assert usual == other != full


def translate(m, batch):
    source = (m.body(batch["x"]) * batch["mask"][..., None]).sum(1)
    return F.cross_entropy(source[..., None].expand(-1, -1, batch["labels"].shape[1]), batch["labels"])


def translations(*targets):
    labels = [torch.randint(6, (4, LENGTH)).masked_fill(~under(lengths), -100) for lengths in targets]
    return [{"x": torch.randn(4, LENGTH, 4).double(), "mask": under(SOURCE), "labels": y} for y in labels]


def test_targets_that_outgrow_their_source_between_checks_are_all_scored():
    data = translations(*[SOURCE] * 5, [7, 16, 11, 3])
    got, _ = fit_both(lambda: Net(translate), data, MicroBatch(size=2, trim_padding="mask"), route="slices")
    assert [shape[1] for shape in got.calls[-1][-2:]] == [16, 11]


def test_targets_without_any_padding_are_not_taken_for_noise():
    data = translations(*[SOURCE] * 5, [16] * 4)
    with pytest.warns(UserWarning, match="trim_padding"):
        fit_both(lambda: Net(translate), data, MicroBatch(size=2, trim_padding="mask"), route="slices")
