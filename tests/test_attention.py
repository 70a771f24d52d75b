"""The projections of `nn.MultiheadAttention`, as layers."""

import random

import pytest
import torch
from torch import nn

import sparsify
from tests.helpers import assert_same, compile_checked, module_of, only_kernels
from tests.test_layouts import operations, rewritten

pytestmark = pytest.mark.usefixtures("strict_fp32")
WIDTH, HEADS = 12, 2


def random_attention(draw):
    """With a maker of its inputs for a batch and a length."""
    is_first, is_batched = draw.random() < 0.6, draw.random() < 0.8
    sources = draw.choice([(0, 0, 0), (0, 1, 1), (0, 0, 1), (0, 1, 2)])
    narrow = {"kdim": 5, "vdim": 5} if sources[1] and draw.random() < 0.4 else {}
    attention = nn.MultiheadAttention(
        WIDTH, HEADS, 0.5, draw.random() < 0.7, batch_first=is_first, **narrow
    )
    for weight in attention.parameters():
        nn.init.normal_(weight, std=0.3)
    mask, is_padded = draw.choice([None, "causal", "each head"]), draw.random() < 0.4
    is_added = draw.random() < 0.5
    flags = {name: draw.random() < 0.5 for name in ("need_weights", "average_attn_weights")}

    def inputs(batch, length):
        batches = (batch,) if is_batched else ()
        rows = (*batches, length) if is_first else (length, *batches)
        tensors = [torch.randn(*rows, n) for n in (WIDTH, *[narrow.get("kdim", WIDTH)] * 2)]
        by_head = torch.rand(HEADS * (batch if is_batched else 1), length, length) < 0.2
        by_head[..., 0] &= flags["need_weights"]  # else torch's own paths differ on a blind query
        causal = torch.ones(length, length, dtype=torch.bool).triu(1)
        padding = (torch.rand(*batches, length) < 0.3).index_fill(-1, torch.tensor(0), False)
        return (*tensors, causal if mask == "causal" else by_head, padding)

    def forward(m, a, b, c, hidden, padding):
        out, weights = m.attention(
            *((a, b, c)[index] for index in sources),
            attn_mask=hidden if mask else None,
            key_padding_mask=padding if is_padded else None,
            is_causal=mask == "causal",
            **flags,
        )
        out = a + out if is_added else out
        return (out,) if weights is None else (out, weights)

    return module_of(forward, attention=attention), inputs, len(set(sources)) + 1, bool(narrow)


@torch.no_grad()
def test_any_call_matches_eager():
    draw = random.Random(0)
    for index in range(30):
        model, inputs, count, is_separate = random_attention(draw)
        part = rewritten(model, inputs(2, 4))
        assert len(list(part.layers())) == (4 if is_separate else count), index
        assert "multi_head_attention_forward" not in operations(part)
        for given in (inputs(2, 4), inputs(3, 5), inputs(1, 1)):
            actual = part.run_graph(*given)
            assert_same(actual if isinstance(actual, tuple) else (actual,), model(*given))


@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layer_is_pruned_tuned_verified_and_saved(norm_first, device, tmp_path):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first)
    sparsify.prune(model.to(device), 0.75)
    x, other = torch.randn(2, 5, 16, device=device), torch.randn(3, 4, 16, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        (model(x) * x).sum().backward()
        optimizer.step()
    fast = compile_checked(model.eval(), x, kernels="csr")
    assert [(r.name, r.kernel, r.sparsity) for r in sparsify.report(fast).layers] == [
        (name, "csr", 0.75) for name in ("self_attn", "self_attn.out_proj", "linear1", "linear2")
    ]
    assert "scaled_dot_product_attention" in operations(fast._root)
    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    with torch.no_grad(), only_kernels():
        assert_same([fast(x), fast(other), loaded(other)], [model(x), model(other), model(other)])
    assert all(layer.rms_error < 1e-4 for layer in sparsify.verify(model, fast, x).layers)
    model.self_attn.out_proj.weight_orig.data *= 2
    with pytest.raises(sparsify.SparsifyError, match=r"'self_attn\.out_proj' is the first layer"):
        sparsify.verify(model, loaded, x)
