import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pong_mcts.kernels.sparse import changed_patches
from pong_mcts.nets.frames import FrameEncoder, court, sharing_scans


def literal(encoder, courts):
    first = encoder.patches.weight.view(24, 4, 3, 4) / 16
    x = F.conv2d(courts.flatten(0, -4).double() - 72, first, encoder.patches.bias, stride=(3, 4))
    return encoder.last(encoder.middle(x.relu()).relu()).relu().flatten(2).mT


@given(
    st.integers(0, 2**31), st.sampled_from([0, 1e-4, 3e-3, 0.02, 1]), st.booleans(), st.booleans()
)
@pytest.mark.slow
def test_skipping_the_background_gives_the_convolutions_and_their_gradients(
    seed, density, biased, view
):
    torch.manual_seed(seed)
    encoder = FrameEncoder(4, sparse=True).double()
    for layer in (encoder.patches, encoder.middle, encoder.last) if biased else ():
        torch.nn.init.normal_(layer.bias)
    frames = torch.randint(256, (9, 5, 96, 96, 3), dtype=torch.uint8)
    frames[..., 1][torch.rand(9, 5, 96, 96) >= density] = 72
    courts = court(frames.unfold(1, 4, 1).movedim(-1, 2)).transpose(0, 1)
    courts = courts if view else courts.contiguous()
    assert (changed_patches(courts, 72) is None) == (density >= 0.02)

    found, wanted, weights = encoder(courts), literal(encoder, courts), list(encoder.parameters())
    torch.testing.assert_close(found, wanted)
    with torch.no_grad():  # What it keeps from call to call must follow the weights.
        for _ in range(2):
            encoder.last.bias += 0.1
            torch.testing.assert_close(encoder(courts), literal(encoder, courts))
    patterns = torch.randn(8, 36, dtype=torch.float64, requires_grad=True)
    wanted = patterns @ literal(encoder, courts)
    direction, weights = torch.randn_like(wanted), [*weights, patterns]
    slopes = torch.autograd.grad(wanted, weights, direction)
    for found in (patterns @ encoder(courts), encoder(courts, patterns)):
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(torch.autograd.grad(found, weights, direction), slopes)


def test_pooling_has_its_gradients_under_activation_checkpointing():
    torch.manual_seed(0)
    encoder, courts = FrameEncoder(4, sparse=True).double(), torch.full((2, 4, 72, 96), 72).byte()
    courts[0, 1, 20, 30] = 200
    patterns = torch.randn(8, 36, dtype=torch.float64, requires_grad=True)
    found, wanted = (
        torch.autograd.grad(pooled.square().sum(), [patterns, *encoder.parameters()])
        for pooled in (
            checkpoint(encoder, courts, patterns, use_reentrant=False),
            patterns @ literal(encoder, courts),
        )
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    "changes",
    [
        {"out_channels": 40},
        {"kernel_size": 5, "padding": 2},
        {"padding_mode": "reflect"},
        {"bias": False},
        {"groups": 2},
    ],
)
def test_a_convolution_of_another_shape_is_not_skipped(changes):
    torch.manual_seed(0)
    encoder, courts = FrameEncoder(4, sparse=True), torch.full((2, 4, 72, 96), 72).byte()
    usual = {"out_channels": 64, "kernel_size": 3, "stride": 2, "padding": 1}
    encoder.last = torch.nn.Conv2d(32, **usual | changes)
    courts[0, 1, 5, 6] = 200
    torch.testing.assert_close(encoder.double()(courts), literal(encoder, courts))


def test_another_device_takes_the_plain_way():
    encoder = FrameEncoder(4, sparse=True).to("meta")
    assert encoder(torch.zeros(3, 4, 72, 96, dtype=torch.uint8, device="meta")).shape == (3, 36, 64)


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_a_shared_scan_serves_only_the_same_frames_in_any_layout(channels):
    torch.manual_seed(0)
    frames = torch.full((3, 4, 72, 96, channels), 72, dtype=torch.uint8)
    frames[torch.rand(frames.shape) < 1e-3] = 200
    courts, encoders = frames[..., -1], [FrameEncoder(4, sparse=True).double() for _ in range(2)]
    with sharing_scans():
        for encoder in encoders:
            for part in (courts, courts[:2], courts[::2], courts[1:]):
                torch.testing.assert_close(encoder(part), literal(encoder, part))
            frames[1, 2, 3, 4] += 50
        with torch.inference_mode():
            torch.testing.assert_close(encoder(courts.clone()), literal(encoder, courts))
    courts[0, 0, 0, 0] += 1
    torch.testing.assert_close(encoders[0](courts), literal(encoders[0], courts))
