"""Blocks are found from structure, or from the user's names."""

import pytest
import torch
from torch import nn

from slicewise import SlicingError
from slicewise.replay.blocks import all_blocks, repeated_blocks
from tests.replay.steps import Block, deep, manage


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.blocks = nn.Linear(2, 2), nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return x


def staged():
    return nn.ModuleDict({"stem": nn.Linear(2, 2), "first": Stage(), "second": Stage()})


BLOCKS = tuple(f"{stage}.blocks.{at}" for stage in ("first", "second") for at in range(2))


def test_repeated_blocks_lie_below_stages_and_above_layers():
    assert tuple(repeated_blocks(staged())) == BLOCKS
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(2)))
    assert list(repeated_blocks(plain)) == ["0", "1"]
    assert not repeated_blocks(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))


def test_the_blocks_of_an_encoder_and_a_decoder():
    model = nn.Transformer(4, 2, 2, 2, 8, batch_first=True)
    assert list(repeated_blocks(model)) == [f"{half}.layers.{at}" for half in ("encoder", "decoder") for at in (0, 1)]


@pytest.mark.parametrize(
    "names", [(Block,), ("Block",), ("tests.replay.steps.Block",), ("first.blocks", *BLOCKS[2:]), True]
)
def test_blocks_by_class_name_or_container(names):
    activations = manage(staged(), checkpoint=names)
    assert activations.forced.checkpointed == BLOCKS
    assert not activations.can_checkpoint


def test_names_need_not_know_of_compilation():
    model = nn.ModuleDict({"net": torch.compile(deep())})
    assert manage(model, checkpoint=("net.1",)).forced.checkpointed == ("net._orig_mod.1",)


def test_an_unknown_name_is_refused_with_some_that_would_do():
    with pytest.raises(SlicingError, match=r"`Blok`.*`Block`, `stem`"):
        manage(staged(), checkpoint=("Blok",))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_stack_among_the_blocks_is_no_error():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.GELU()))
    stack = nn.Sequential(scripted, *(nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(2)))
    assert ("2",) in all_blocks(stack)
