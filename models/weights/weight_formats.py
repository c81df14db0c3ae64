"""How a model's weights are quantised, as runs, adapters and results record it."""

from typing import NamedTuple

from ..architecture import EXPERT_MATRICES, Architecture

UNQUANTISED = "unquantised"


def encoding_names(architecture: Architecture, experts: bool = True) -> str | None:
    """Such as Q4_K+Q6_K, or None if no matrix is coded."""
    names = {encoding.name for (_, path), encoding in architecture.encodings if experts or path not in EXPERT_MATRICES}
    return "+".join(sorted(names)) or None


class WeightFormats(NamedTuple):
    """The `encoding_names` of a quantised checkpoint, and the two flags. Nothing is set for an unquantised model."""

    encodings: str | None = None
    weight_dtype: str | None = None
    expert_dtype: str | None = None

    @property
    def flags(self) -> dict[str, str | None]:
        return {"--weight_dtype": self.weight_dtype, "--expert_dtype": self.expert_dtype}

    def contrast(self, other: "WeightFormats") -> tuple[str, str]:
        """Words for each, such as "int4 experts" and "unquantised", where the second leaves out the noun."""
        own, others = (each.encodings or each.weight_dtype for each in (self, other))
        if not (own or others):
            return f"{self.expert_dtype or UNQUANTISED} experts", other.expert_dtype or UNQUANTISED
        first, second = (f" with {each.expert_dtype} experts" * bool(each.expert_dtype) for each in (self, other))
        return f"{own or UNQUANTISED} weights{first}", f"{others or UNQUANTISED}{second}"
