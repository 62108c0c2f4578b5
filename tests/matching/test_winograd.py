import numpy as np
import pytest
import torch
import torch.nn.functional as F

from calibnet.matching.cmrnext import winograd


@pytest.mark.parametrize("kernel", [(3, 3), (1, 5), (5, 1)])
@pytest.mark.parametrize("seed", range(8))
def test_it_equals_torchs_convolution(kernel, seed, monkeypatch):
    monkeypatch.setattr(winograd, "_BAND_VALUES", 2000)
    torch.manual_seed(seed)
    batch, source, target, height, width = np.random.default_rng(seed).integers(
        1, [4, 9, 9, 30, 30]
    )
    maps, weight = torch.randn(batch, source, height, width), torch.randn(target, source, *kernel)
    bias = torch.randn(target) if seed % 2 else None
    expected = F.conv2d(maps, weight, bias, padding="same")
    torch.testing.assert_close(
        winograd.convolve_maps(maps, weight, bias), expected, atol=2e-4, rtol=0
    )
