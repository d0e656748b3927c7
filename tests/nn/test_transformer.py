import pytest
import torch
from torch import nn

from pipeline.data.padding import pad_to
from pipeline.nn.packing import pack
from pipeline.nn.transformer import Attention, PackedEncoder

COUNTS = [3, 0, 1, 4]


def test_rows_come_back_from_the_grid():
    packing = pack(COUNTS, rows=10, examples=6, slots=5)
    rows = torch.arange(10.0)[:, None]
    grid = packing.to_grid(rows)
    assert grid.shape == (6, 5, 1)
    assert grid[packing.filled].flatten().tolist() == list(range(8))
    assert packing.to_rows(grid)[packing.real].flatten().tolist() == list(range(8))


@pytest.mark.parametrize("padded", [12, 200], ids=["as one sequence", "on the grid"])
@pytest.mark.parametrize("pre_norm", [False, True])
def test_packed_encoder_equals_torchs_layer_on_each_example_alone(pre_norm, padded):
    torch.manual_seed(0)
    ours = PackedEncoder(8, layers=1, heads=2, ffn_width=16, dropout=0.0, pre_norm=pre_norm)
    theirs = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, norm_first=pre_norm)
    attention, ffn = ours.attention[0].inner, ours.feed_forward[0].inner
    theirs.self_attn.in_proj_weight = attention.query_key_value.weight
    theirs.self_attn.in_proj_bias = attention.query_key_value.bias
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = attention.output, ffn[0], ffn[2]

    rows = torch.randn(8, 8)
    expected = torch.cat([ours.norm(theirs(example)) for example in rows.split(COUNTS) if len(example)])
    actual = ours(pad_to(rows, [padded], value=100), pack(COUNTS, rows=padded, examples=5, slots=6))
    torch.testing.assert_close(actual[:8], expected)
    assert actual.isfinite().all()


def test_attention_ignores_masked_keys_and_gives_zero_without_any():
    torch.manual_seed(0)
    attention, x, memory = Attention(8, 2), torch.randn(2, 3, 8), torch.randn(2, 4, 8)
    mask = torch.tensor([[True, True, False, False], [False] * 4])
    result = attention(x, mask, memory)
    torch.testing.assert_close(result[:1], attention(x[:1], mask[:1, :2], memory[:1, :2]))
    assert (result[1] == 0).all()
