"""The three networks of the adversarial autoencoder, for images whose side is a multiple of 4."""

from torch import nn


def encoder(channels: int, size: int, width: int, code_size: int) -> nn.Module:
    def down(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = [*down(channels, width, 1), *down(width, 2 * width, 2), *down(2 * width, 4 * width, 2)]
    # Codes are centred: else one large offset would make every cosine 1, and all codes would gather in one Gaussian.
    head = nn.Linear(4 * width * (size // 4) ** 2, code_size, bias=False), nn.BatchNorm1d(code_size, affine=False)
    return nn.Sequential(*layers, nn.Flatten(), *head)


def decoder(channels: int, size: int, width: int, code_size: int) -> nn.Module:
    def up(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.ConvTranspose2d(inputs, outputs, 4, 2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    seed = nn.Linear(code_size, 4 * width * (size // 4) ** 2), nn.Unflatten(1, (4 * width, size // 4, size // 4))
    layers = [*seed, nn.ReLU(), *up(4 * width, 2 * width), *up(2 * width, width)]
    return nn.Sequential(*layers, nn.Conv2d(width, channels, 3, padding=1))


def discriminator(code_size: int, width: int = 256) -> nn.Module:
    hidden = nn.Linear(code_size, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(width, 1))
