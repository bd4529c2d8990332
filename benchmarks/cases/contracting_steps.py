"""Steps of scientific programs that are mostly contractions. They go through `patch`.

A builder returns the step, its arguments, and a faster way by hand.
"""

import itertools

import numpy as np
import torch
import torch.nn.functional as F


def triples(occupied=8, virtual=100):
    """One term of the (T) correction in NumPy. BLAS's dot at its end leaves threads spinning."""
    shuffles = [
        zip(*x, strict=True) for x in itertools.permutations(zip(range(3), "abc", strict=True))
    ]
    shuffles = [(*holes, "".join(labels)) for holes, labels in shuffles]

    def step(amplitudes, particles, holes):
        total = np.zeros((virtual,) * 3)
        for i, j, k, (a, b, c) in shuffles:
            total += np.einsum(f"{a}{b}f,{c}f->abc", particles[i], amplitudes[k, j], optimize=True)
            total -= np.einsum(
                f"{a}m,m{b}{c}->abc", holes[i, :, j], amplitudes[:, k], optimize=True
            )
        return np.vdot(total, total)

    def by_hand(amplitudes, particles, holes):
        """Both products of a pair have one layout, and are transposed together."""
        total = np.zeros((virtual,) * 3)
        for i, j, k, labels in shuffles:
            pair = np.dot(particles[i].reshape(-1, virtual), amplitudes[k, j].T).reshape(
                virtual, -1
            )
            pair -= holes[i, :, j] @ amplitudes[:, k].reshape(occupied, -1)
            total += np.einsum(f"{labels}->abc", pair.reshape(total.shape))
        return np.vdot(total, total)

    o, v, random = occupied, virtual, np.random.default_rng(0).random
    return step, (random((o, o, v, v)), random((o, v, v, v)), random((o, v, o, o))), by_hand


def fourier_layer(batch=16, channels=32, modes=12, size=64):
    """Forward and backward through a layer of a Fourier neural operator."""

    def gradients(y, *leaves):
        return torch.autograd.grad(F.gelu(y).square().mean(), leaves)

    def step(x, weights):
        spectrum = torch.fft.rfft2(x)
        mixed = torch.zeros_like(spectrum)
        for rows, weight in zip(
            (slice(modes), slice(-modes, None)), weights.chunk(2, 2), strict=True
        ):
            mixed[..., rows, :modes] = torch.einsum(
                "bixy,ioxy->boxy", spectrum[..., rows, :modes], weight
            )
        return gradients(torch.fft.irfft2(mixed, s=(size, size)), x, weights)

    def transform(frequencies):
        angles = torch.outer(torch.arange(size), frequencies).double() * (-2 * torch.pi / size)
        return torch.polar(torch.ones_like(angles), angles).cfloat()

    low = torch.arange(modes)
    down, across = transform(torch.cat([low, low - modes])), transform(low)
    forth = torch.view_as_real(across).flatten(1)
    back = torch.view_as_real(across * (1 + (low > 0)) / size**2).flatten(1).T

    def by_hand(x, weights):
        """Products give only the modes that are kept, and those lie outermost."""
        rows = torch.view_as_complex((x @ forth).unflatten(-1, (modes, 2)))
        kept = down.T @ rows.permute(2, 3, 0, 1).reshape(size, -1)
        kept = (
            kept.view(-1, batch, channels) @ weights.permute(2, 3, 0, 1).flatten(0, 1).contiguous()
        )
        rows = (down.conj() @ kept.view(2 * modes, -1)).view(size, modes, batch, channels)
        y = torch.view_as_real(rows.permute(2, 3, 0, 1).contiguous()).flatten(-2) @ back
        return gradients(y, x, weights)

    x = torch.randn(batch, channels, size, size, requires_grad=True)
    weights = torch.randn(channels, channels, 2 * modes, modes, dtype=torch.cfloat)
    return step, (x, weights.requires_grad_()), by_hand


def tensor_product(edges=2000, channels=32):
    """Training on forces through an equivariant product. Its features are blocks of a flat row."""
    paths = [
        (i, j, k)
        for i, j, k in itertools.product(range(3), repeat=3)
        if abs(i - j) <= k <= i + j and (i + j + k) % 2 == 0
    ]
    couplings = [torch.randn([2 * degree + 1 for degree in path]) / 4 for path in paths]

    def gradients(blocks, features, harmonics, weights):
        energy = torch.cat(blocks, 1).square().mean()
        (forces,) = torch.autograd.grad(energy, harmonics, create_graph=True)
        return torch.autograd.grad(forces.square().sum(), (features, weights))

    def step(features, harmonics, weights):
        blocks = []
        for at, ((i, j, _), coupling) in enumerate(zip(paths, couplings, strict=True)):
            left = features[:, i**2 * channels : (i + 1) ** 2 * channels].reshape(
                edges, channels, -1
            )
            right, weight = (
                harmonics[:, j**2 : (j + 1) ** 2],
                weights[:, at * channels : (at + 1) * channels],
            )
            blocks.append(
                torch.einsum("zu,ijk,zui,zj->zuk", weight, coupling, left, right).flatten(1)
            )
        return gradients(blocks, features, harmonics, weights)

    def by_hand(features, harmonics, weights):
        """Each operand is split once, the channels lie innermost, and each edge has a matrix."""
        lefts = features.split([channels * width for width in (1, 3, 5)], 1)
        lefts = [x.view(edges, channels, -1).mT.contiguous() for x in lefts]
        rights, blocks = harmonics.split([1, 3, 5], 1), []
        for (i, j, k), coupling, weight in zip(
            paths, couplings, weights.split(channels, 1), strict=True
        ):
            matrices = rights[j] @ coupling.permute(1, 2, 0).flatten(1)
            blocks.append(
                (matrices.view(edges, 2 * k + 1, -1) @ lefts[i] * weight[:, None]).flatten(1)
            )
        return gradients(blocks, features, harmonics, weights)

    widths = 9 * channels, 9, len(paths) * channels
    return step, tuple(torch.randn(edges, width, requires_grad=True) for width in widths), by_hand


# Each with the options of `patch`.
STEPS = {
    "triples": (triples, {"numpy": True}),
    "fourier_layer": (fourier_layer, {"operators": True}),
    "tensor_product": (tensor_product, {"operators": True}),
}
