"""Well-known models. Those built from a configuration have seeded random weights."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


class UNet(nn.Module):
    """Four levels of two 3x3 convolutions, each with BatchNorm and ReLU."""

    def __init__(self, width=32):
        super().__init__()
        widths = [width << level for level in range(4)]
        self.encoder = nn.ModuleList(map(_level, [3, *widths], widths))
        self.decoder = nn.ModuleList(_level(3 * w, w) for w in reversed(widths[:-1]))
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        features = [self.encoder[0](x)]
        for level in self.encoder[1:]:
            features.append(level(F.max_pool2d(features[-1], 2)))
        x = features.pop()
        for level in self.decoder:
            x = level(torch.cat([F.interpolate(x, scale_factor=2.0), features.pop()], 1))
        return self.head(x)


def _level(inputs, outputs):
    layers = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


def _from_config(name, **settings):
    import transformers

    return transformers.AutoModel.from_config(getattr(transformers, f"{name}Config")(**settings))


def resnet50():
    return _from_config("ResNet")


def mobilenet_v2():
    return _from_config("MobileNetV2", tf_padding=False, initializer_range=0.2)


def minilm():
    sizes = {"hidden_size": 384, "intermediate_size": 1536}
    return _from_config("Bert", num_hidden_layers=6, num_attention_heads=12, **sizes)


def distilbert():
    return _from_config("DistilBert")


def vit_base():
    return _from_config("ViT")


def images(batch, side=224):
    return torch.randn(batch, 3, side, side)


def photographs(like):
    """Those of scikit-image, with values from 0 to 1. Some have black or saturated regions."""
    from skimage import data

    names = itertools.cycle(("astronaut", "coffee", "rocket", "chelsea"))
    pixels = (torch.from_numpy(getattr(data, next(names))()).permute(2, 0, 1) for _ in like)
    resized = [F.interpolate(x[None] / 255, like.shape[2:], mode="area") for x in pixels]
    return torch.cat(resized).contiguous()


def tokens(batch, length):
    return torch.randint(1000, 20000, (batch, length))


def resnet18():
    widths = [64, 128, 256, 512]
    return _from_config("ResNet", layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=widths)


def pretrained(name):
    import transformers

    return transformers.AutoModel.from_pretrained(name)


class HiddenState(nn.Module):
    """Returns a model's first output alone, so that every peer can export it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)[0]


RESNET50, MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"

# How to build each model, and its input.
SERVED = {
    "resnet50_one_image": (lambda: pretrained(RESNET50), lambda: images(1)),
    "resnet50_batch": (lambda: pretrained(RESNET50), lambda: images(8)),
    "resnet18": (resnet18, lambda: images(4)),
    "unet": (UNet, lambda: images(1, 192)),
    "mobilenet_v2": (mobilenet_v2, lambda: images(4)),
    "minilm_query": (lambda: pretrained(MINILM), lambda: tokens(1, 24)),
    "minilm_batch": (lambda: pretrained(MINILM), lambda: tokens(8, 128)),
    "distilbert_query": (
        lambda: pretrained("distilbert/distilbert-base-uncased"),
        lambda: tokens(1, 32),
    ),
    "vit_base": (lambda: pretrained("google/vit-base-patch16-224"), lambda: images(1)),
}


def _family(name, example, **settings):
    return lambda: _from_config(name, **settings), example


def _volumes():
    def block(inputs, outputs, stride):
        return nn.Conv3d(inputs, outputs, 3, stride, 1), nn.BatchNorm3d(outputs), nn.LeakyReLU()

    layers = [*block(1, 24, 1), *block(24, 48, 2), *block(48, 48, 1), *block(48, 96, 2)]
    return nn.Sequential(*layers, nn.ConvTranspose3d(96, 24, 2, 2), nn.ReLU(), nn.Conv3d(24, 3, 1))


def _segmenter():
    import transformers

    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig())


def _whisper_encoder():
    sizes = {"d_model": 384, "encoder_layers": 4, "decoder_layers": 1, "max_source_positions": 500}
    return _from_config("Whisper", **sizes).encoder


# These played no part in the design.
OTHER_FAMILIES = {
    "regnet_grouped": _family("RegNet", lambda: images(1)),
    "conv3d": (_volumes, lambda: torch.randn(1, 1, 32, 48, 48)),
    "convnext": _family("ConvNext", lambda: images(1)),
    "segformer": (_segmenter, lambda: images(1, 256)),
    "wav2vec2": _family("Wav2Vec2", lambda: torch.randn(1, 32000), num_hidden_layers=4),
    "whisper_encoder": (_whisper_encoder, lambda: torch.randn(1, 80, 1000)),
    "swin": _family("Swin", lambda: images(1)),
    "deberta": _family(
        "DebertaV2",
        lambda: tokens(1, 48),
        hidden_size=384,
        num_hidden_layers=6,
        num_attention_heads=6,
        intermediate_size=1536,
    ),
    "efficientnet": _family(
        "EfficientNet",
        lambda: images(1),
        width_coefficient=1.0,
        depth_coefficient=1.0,
        hidden_dim=1280,
        initializer_range=0.3,
    ),
    "odd_sizes": _family(
        "ResNet",
        lambda: torch.randn(3, 3, 173, 211),
        embedding_size=37,
        hidden_sizes=[45, 91, 150, 301],
        depths=[2] * 4,
        layer_type="basic",
    ),
}


def load(name):
    """A model in eval mode that returns one tensor, and its input."""
    torch.manual_seed(0)
    build, example = (SERVED | OTHER_FAMILIES)[name]
    model = build()
    return (HiddenState(model) if hasattr(model, "config") else model).eval(), example()
