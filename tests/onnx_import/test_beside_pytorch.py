"""Small nets that PyTorch exports give PyTorch's outputs and gradients."""

import warnings

import numpy as np
import pytest

import flowlayers as fl
from tests.compiler.numpy_device import NumpyDevice
from tests.onnx_import.building import assert_close, noise

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.bn2 = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8, padding_mode="reflect")
        self.gate, self.norm = nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8)
        self.up = nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1)

    def forward(self, x):
        y = F.max_pool2d(F.relu6(self.bn1(self.conv1(x))), 3, 2, 1, ceil_mode=True)
        y = y + F.hardswish(self.bn2(self.depthwise(y)))
        y = self.norm(y * torch.sigmoid(self.gate(F.adaptive_avg_pool2d(y, 1))))
        a, b = F.avg_pool2d(y, 3, 2, ceil_mode=True).chunk(2, 1)
        y = self.up(torch.cat([F.silu(b), a], 1))
        return F.interpolate(y, size=x.shape[2:], mode="bilinear", align_corners=False)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 1, 8))
        self.norm, self.qkv, self.head = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 5)
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        y = self.patches(torch.roll(x, 2, 3)).flatten(2).transpose(1, 2)
        y = torch.cat([self.token.expand(y.shape[0], -1, -1), y], 1)
        q, k, v = self.qkv(self.norm(y)).reshape(y.shape[0], -1, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        y = y + F.gelu(((q @ k.transpose(2, 3) / 2).softmax(-1) @ v).transpose(1, 2).flatten(2))
        y = y.clone()
        y[:, 1:3] = 2 * y[:, 3:5]
        return F.log_softmax(self.head(y.mean(1)) * self.temperature, 1)


class LearnedPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.top, self.power = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor([3.0]))

    def forward(self, x):
        y = self.conv(x).clamp(max=self.top).clamp(min=1e-6)
        return y.pow(self.power).mean((2, 3)).pow(1 / self.power)


@pytest.mark.parametrize(("opset", "device"), [(11, None), (13, None), (17, "cpu"), (20, None)])
@pytest.mark.parametrize("kind", [Segmenter, Transformer, LearnedPooling])
def test_outputs_and_gradients_are_pytorchs_at_another_size(kind, opset, device):
    torch.manual_seed(0)
    net = kind().eval()
    if kind is Segmenter:
        net.bn1.running_mean.normal_()  # bn2 stays fresh, so the exporter merges its bias with its mean.
    options = {
        "input_names": ["input"],
        "output_names": ["output"],
        "dynamic_axes": {"input": {0: "n", 2: "h", 3: "w"}},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = (torch.randn(2, 3, 16, 16),)
        torch.onnx.export(
            net, example, "net.onnx", dynamo=False, opset_version=opset, do_constant_folding=False, **options
        )
    model, x = fl.load("net.onnx", device=device or NumpyDevice()), noise(3, 3, 20, 28)
    expected = net(torch.tensor(x))
    assert_close(model.forward({"input": x})["output"], expected.detach().numpy())
    upstream = noise(*expected.shape)
    expected.backward(torch.tensor(upstream))
    model.backward({"output": upstream})
    gradients = {name: each.grad.numpy() for name, each in net.named_parameters()}
    assert set(model.gradients) == set(gradients)
    for name, gradient in gradients.items():
        assert_close(model.gradients[name], np.asarray(gradient))
