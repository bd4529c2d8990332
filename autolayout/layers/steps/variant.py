"""One way to make a step, as a recipe stores it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Variant:
    """A lowering and its options. Each lowering reads those that concern it."""

    lowering: str
    pack: int = 0  # A bit for each input that is first copied into a better layout.
    swap: bool = False  # The first input's labels go innermost, not the second's.
    buffered: bool = False  # The last step writes in its own order, and a copy follows.
    vector: str = ""  # The label along which a kernel uses vector registers.
    width: int = 1  # The elements in such a register.
    tile: dict[str, int] = field(default_factory=dict)  # Registers along each label.
    fixed: dict[str, int] = field(default_factory=dict)  # Sizes that a kernel is specialised for.
    terms: int = 0  # Sums are cut into partial sums of this length, if not 0.
    general: bool = False  # Its kernels serve every size of the bucket.
    mirror: bool = False  # The inputs change places in the kernel.
    prefetch: bool = False  # A loop nest asks early for an input that comes from memory.

    def __str__(self) -> str:
        notes = [
            f"pack {'+'.join(str(i) for i in range(8) if self.pack >> i & 1)}" * bool(self.pack),
            "swapped" * self.swap,
            "buffered" * self.buffered,
            f"width {self.width}" * (self.width > 1),
            f"partial sums of {self.terms}" * bool(self.terms),
            "prefetching" * self.prefetch,
            "general" * (self.general and self.lowering == "loops"),
        ]
        return f"{self.lowering}({', '.join(filter(None, notes))})".removesuffix("()")


SCALAR = Variant("indexed")  # One kernel for all the tiny steps of a network.
