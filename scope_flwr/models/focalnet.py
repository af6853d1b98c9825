"""A one-stage FocalNet (Yang et al., 2022), with its projections as separate layers."""

from torch import Tensor, nn
from torch.nn import functional as F

PATCH = 4
LEVELS = 2
# The matrices that TransFed generates for each site.
PROJECTIONS = ("query.weight", "context.weight", "modulator.weight")


class FocalModulation(nn.Module):
    """FM(X) = (Q ⊙ ((Σ_l Γ_l ⊙ Z_l) W_h)) W_o, on batch × height × width × D."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.context = nn.Linear(width, width)
        self.gates = nn.Linear(width, LEVELS + 1)
        self.levels = nn.ModuleList(
            nn.Conv2d(width, width, 3 + 2 * level, padding=1 + level, groups=width, bias=False)
            for level in range(LEVELS)
        )
        self.modulator = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        z = self.context(x).permute(0, 3, 1, 2)
        gates = self.gates(x).permute(0, 3, 1, 2).split(1, dim=1)
        parts = [z := F.gelu(level(z)) for level in self.levels]
        parts.append(F.gelu(z.mean(dim=(2, 3), keepdim=True)))
        gathered = gates[0] * parts[0]
        for gate, part in zip(gates[1:], parts[1:], strict=True):
            gathered = gathered + gate * part
        return self.out(self.query(x) * self.modulator(gathered.permute(0, 2, 3, 1)))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.modulation = FocalModulation(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.modulation(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class FocalNet(nn.Module):
    """Cuts an image into patches, modulates them in `depth` blocks, and takes their mean."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, PATCH, stride=PATCH)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.norm(self.blocks(self.patches(pixels).permute(0, 2, 3, 1))).mean(dim=(1, 2))
