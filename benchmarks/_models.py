"""The architectures of AWS's published benchmarks. A builder takes a batch size, and gives a model and its inputs."""

from functools import partial
from itertools import pairwise

import diffusers
import torch
import transformers
from torch import nn

Example = tuple[nn.Module, dict[str, torch.Tensor]]

BERT_LARGE = {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
RESNET_DEPTHS = {18: [2, 2, 2, 2], 50: [3, 4, 6, 3], 152: [3, 8, 36, 3]}


def text(batch: int) -> dict[str, torch.Tensor]:
    return {name: torch.ones(batch, 128, dtype=torch.long) for name in ("input_ids", "attention_mask")}


def pixels(batch: int) -> torch.Tensor:
    return torch.zeros(batch, 3, 224, 224)


def bert(batch: int, **sizes: int) -> Example:
    return transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False), text(batch)


def vit(batch: int, classes: int = 1000) -> Example:
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=classes))
    return model, {"pixel_values": pixels(batch)}


def resnet(batch: int, layers: int) -> Example:
    config = transformers.ResNetConfig(depths=RESNET_DEPTHS[layers], num_labels=1000)
    if layers < 50:
        config.layer_type, config.hidden_sizes = "basic", [64, 128, 256, 512]
    return transformers.ResNetForImageClassification(config), {"pixel_values": pixels(batch)}


def vgg16(batch: int) -> Example:
    model = nn.Sequential()
    for channels in [3, 64, 64], [64, 128, 128], [128, *[256] * 3], [256, *[512] * 3], [512] * 4:
        for inputs, outputs in pairwise(channels):
            model.extend([nn.Conv2d(inputs, outputs, 3, padding="same"), nn.ReLU()])
        model.append(nn.MaxPool2d(2))
    model.append(nn.Flatten())
    for inputs, outputs in pairwise([512 * 7 * 7, 4096, 4096]):
        model.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    return model.append(nn.Linear(4096, 1000)), {"input": pixels(batch)}


def _two_convolutions(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for channels in inputs, outputs:
        layers.extend([nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()])
    return layers


class _Level(nn.Module):
    """One resolution of a UNet, with all the coarser ones inside it."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        inner = _Level if channels < 512 else _two_convolutions
        self.enter, self.leave = _two_convolutions(inputs, channels), _two_convolutions(2 * channels, channels)
        widen = nn.ConvTranspose2d(2 * channels, channels, kernel_size=2, stride=2)
        self.coarser = nn.Sequential(nn.MaxPool2d(2), inner(channels, 2 * channels), widen)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.enter(x)
        return self.leave(torch.cat([x, self.coarser(x)], dim=1))


def unet(batch: int) -> Example:
    return nn.Sequential(_Level(3, 64), nn.Conv2d(64, 2, 1)), {"input": pixels(batch)}


def sd2_denoiser(batch: int, latent: tuple[int, int, int]) -> Example:
    heads = {"attention_head_dim": (5, 10, 20, 20), "cross_attention_dim": 1024, "use_linear_projection": True}
    model = diffusers.UNet2DConditionModel(in_channels=latent[0], **heads).to(torch.bfloat16)
    zeros = partial(torch.zeros, batch, dtype=torch.bfloat16)
    return model, {"sample": zeros(*latent), "timestep": zeros(), "encoder_hidden_states": zeros(77, 1024)}


def sd2_decoder(batch: int, latent: tuple[int, int, int]) -> Example:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    model = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
    return model.decoder, {"sample": torch.zeros(batch, 4, *latent[1:])}
