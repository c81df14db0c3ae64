"""A model's files, matched against an architecture before any weight is read."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ...common.errors import UserError
from ...kernels.formats.coded import Encoded, Encoding
from ..architecture import EXPERT_MATRICES, Architecture, MatrixKey, NgramSpec
from ..network.decoder import Decoder
from ..network.ngrams import LookUp
from ..readers.stored import Contents, Rows, Stored
from .matrices import drafter_expert_encodings

_EMBEDDING, _HEAD = (None, "embedding"), (None, "head")
_OF_EVERY_DRAFTER = "drafter.embedding_norm.weight"


class Checkpoint:
    """Finds the tensors behind every parameter and expert, and refuses any that is missing, misshapen or surplus.

    Attributes:
      architecture: The given one, with the encodings that the files have. It is untied if they hold a different
        head, and has no drafting layer if they lack it.
      parameters: By (layer, path in the layer), with None for the layer of the decoder's own parameters.
      experts: For each layer with experts, the gate [F, H], up [F, H] and down [H, F] of each expert.
      repeated_head: A tied head that the files hold all the same.
    """

    def __init__(self, contents: Contents, architecture: Architecture) -> None:
        self.files = contents.files
        architecture = dataclasses.replace(architecture, encodings=())
        if architecture.drafter and not contents.has(architecture, (architecture.drafter, _OF_EVERY_DRAFTER)):
            architecture = architecture.without_drafter()  # transformers saves a model without it, but keeps the key.
        table, tied, moe = (architecture.vocabulary, architecture.hidden), architecture.tied_head, architecture.moe
        has_head = contents.has(architecture, _HEAD)
        only_head = tied and has_head and not contents.has(architecture, _EMBEDDING)
        self.parameters: dict[MatrixKey, Stored] = {
            _EMBEDDING: contents.parameter(architecture, _HEAD if only_head else _EMBEDDING, table),
        }
        self.repeated_head: Stored | None = None
        if has_head or not tied:
            head = contents.parameter(architecture, _HEAD, table)
            # As in transformers, a stored head that differs wins over the config.
            if not (tied := tied and _equal(self.parameters[_EMBEDDING], head)):
                self.parameters[_HEAD] = head
            else:
                self.repeated_head = head
        for layers, path, parameter in Decoder(architecture, np.dtype(np.float32)).parameters():
            for layer in layers:
                if (key := (layer, path)) in (_EMBEDDING, _HEAD):
                    continue
                whole = parameter.get_value().shape
                shape = whole if layer is None else whole[1:]  # A stack's first axis is its layers.
                stored = contents.parameter(architecture, key, shape)
                self.parameters[key] = stored.viewed(shape) if stored.encoding and parameter.never_coded else stored
        self._tables = {
            x.ngrams: contents.ngram_table(n, x.ngrams) for n, x in enumerate(architecture.layers) if x.ngrams
        }
        self.experts = {
            layer: contents.experts(architecture, layer, moe) for layer in architecture.expert_layers if moe
        }
        if surplus := contents.surplus():
            raise UserError(
                f"{self.files.origin} has {len(surplus)} tensor(s) that its config has no use for, such as "
                f"{surplus[0]}; {contents.advice}"
            )
        self.architecture = with_encodings(dataclasses.replace(architecture, tied_head=tied), self._encodings())
        for expert in self.experts.get(architecture.drafter or -1, ()):
            wanted = (self.architecture.encoding_of.get((architecture.drafter, path)) for path in EXPERT_MATRICES)
            expert[:] = [x if x.encoding == own else x.viewed(x.shape) for x, own in zip(expert, wanted, strict=True)]

    def watch(self, strictly: bool) -> Callable[[], None]:
        return self.files.watch(strictly)

    def read_parameter(
        self, layer: int | None, path: str, region: tuple[slice, ...], shape: tuple[int, ...]
    ) -> np.ndarray:
        return self.parameters[layer, path].read_plain(region[0])[:, *region[1:]]

    def read_matrix(self, key: MatrixKey, rows: slice, expert: int | None = None) -> Encoded | np.ndarray:
        """Some outputs of a matrix [outputs, inputs], plain or in `architecture.encoding_of[key]`."""
        layer, path = key
        if layer is None or expert is None:
            return self.parameters[key].read(rows)
        return self.experts[layer][expert][EXPERT_MATRICES.index(path)].read(rows)

    def read_expert(self, layer: int, expert: int, width: slice | None = None) -> list[np.ndarray]:
        """Gate [F, H], up [F, H] and down [H, F] of a plain expert, or only the part `width` of F."""
        (gate, up, down), width = self.experts[layer][expert], width or slice(None)
        return [gate.read_plain(width), up.read_plain(width), down.read_plain()[:, width]]

    def ngram_table(self, spec: NgramSpec) -> LookUp:
        return self._tables[spec]

    def _encodings(self) -> dict[MatrixKey, Encoding | None]:
        encodings = {key: stored.encoding for key, stored in self.parameters.items()}
        for layer, experts in self.experts.items():
            for path, (first, *others) in zip(EXPERT_MATRICES, zip(*experts, strict=True), strict=True):
                if other := next((other for other in others if other.encoding != first.encoding), None):
                    kinds = [each.encoding.name if each.encoding else "unquantised" for each in (first, other)]
                    raise UserError(
                        f"{first.name} in {self.files.origin} is {kinds[0]}, and {other.name} is {kinds[1]} or has "
                        "other groups, but the experts of one layer must be stored alike; use another release"
                    )
                encodings[layer, path] = first.encoding
        return encodings


def with_encodings(architecture: Architecture, encodings: dict[MatrixKey, Encoding | None]) -> Architecture:
    """In one order, so that a config and its files give equal architectures."""
    encodings = encodings | drafter_expert_encodings(architecture, encodings)
    quantised = ((key, encoding) for key, encoding in encodings.items() if encoding)
    return dataclasses.replace(architecture, encodings=tuple(sorted(quantised, key=lambda item: str(item[0]))))


def arrays_of(rows: Rows) -> tuple[np.ndarray, ...]:
    return (rows.codes, *rows.factors) if isinstance(rows, Encoded) else (rows,)


def _equal(first: Stored, second: Stored) -> bool:
    chunks = (slice(start, start + 4096) for start in range(0, first.shape[0], 4096))
    return first.name == second.name or (
        first.encoding == second.encoding
        and all(all(map(np.array_equal, arrays_of(first.read(rows)), arrays_of(second.read(rows)))) for rows in chunks)
    )
