import math

import pytest
import torch

from arl_trainer.engines.sampling import distributions, draw


@pytest.mark.parametrize("vocab", [5, 512, 1031])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_draw_is_the_token_at_its_quantile_in_float64(vocab, dtype):
    source = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(200, vocab, generator=source)).to(dtype)
    temperatures = 0.5 + torch.rand(200, generator=source)
    uniforms = torch.rand(200, generator=source, dtype=torch.float64)
    tokens, probabilities = zip(*draw(distributions(logits, temperatures.tolist()), uniforms.tolist()), strict=True)

    exact = (logits.double() / temperatures[:, None]).softmax(1)
    wanted = (exact.cumsum(1) <= uniforms[:, None]).sum(1)
    assert list(tokens) == wanted.tolist()
    assert probabilities == pytest.approx(exact[range(200), wanted].tolist(), rel=1e-5)


def test_the_outermost_quantiles_give_no_impossible_token():
    logits = torch.full((1, 1000), -torch.inf)
    logits[0, [300, 301, 600]] = torch.tensor([0.3, -1.0, 2.0])
    drawn = draw(distributions(logits, [1.0]) * 2, [0.0, math.nextafter(1, 0)])
    assert [token for token, _ in drawn] == [300, 600]


def test_a_greedy_row_is_sure_and_a_nan_shows():
    logits = torch.tensor([[0.0, 2.0, 1.0], [0.0, torch.nan, 1.0]])
    greedy, (_, spoilt) = draw(distributions(logits, [0, 1.0]), [0.99, 0.5])
    assert greedy == (1, 1.0)
    assert math.isnan(spoilt)
