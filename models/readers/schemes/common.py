"""What the schemes share: their interface, the tensors of one quantised matrix, and ways to unpack bits."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ....common.errors import UserError
from ....kernels.formats.coded import Encoded, Encoding
from ....kernels.formats.coded.encoding import LEAST_SPAN, Kind
from ...hf.config import Config
from ...hf.tensor_files import TensorInfo
from ..stored import Contents, Shape, Stored

type Reader = Callable[[slice], np.ndarray]

FLOAT_KINDS: Mapping[str, Kind] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
HEAD = "lm_head"


class Matrix:
    """The tensors that stand for one `weight` [outputs, inputs], or for a stack of them.

    Each is known by a suffix: `_scale` is `weight_scale`, `.scales` is the module's `scales`, and none is the weight.
    """

    def __init__(self, contents: Contents, weight: str, shape: Shape) -> None:
        self.shape, self.files, self.taken = shape, contents.files, list[str]()
        *self.stack, self.outputs, self.inputs = shape
        self._contents, self._weight = contents, weight

    def name(self, suffix: str) -> str:
        return (self._weight.removesuffix(".weight") if suffix.startswith(".") else self._weight) + suffix

    def info(self, suffix: str) -> TensorInfo | None:
        return self.files.tensors.get(self.name(suffix))

    def either(self, first: str, second: str) -> str:
        """The suffix that is there."""
        if not (self.info(first) or self.info(second)):
            raise self._contents.lacking([f"{self.name(first)} or {self.name(second)}"])
        return first if self.info(first) else second

    def take(self, suffix: str, dtypes: Collection[str], *shapes: Shape) -> str:
        """The name of a tensor that has one of these types and shapes. Libraries differ in its axes of size one."""
        name, info = self.name(suffix), self.info(suffix)
        if info is None:
            raise self._contents.lacking([name])
        if info.dtype not in dtypes:
            raise self.refusal(suffix, f"is stored as {info.dtype}, but the config implies {' or '.join(dtypes)}")
        if _squeezed(info.shape) not in map(_squeezed, shapes):
            raise self._contents.misshapen(name, info.shape, shapes[0])
        self.taken.append(name)
        return name

    def rows(self, suffix: str, dtypes: Collection[str], *row: int) -> Reader:
        """Of a tensor with a `row` for each output, which is read flat."""
        name = self.take(suffix, dtypes, (*self.shape[:-1], *row))
        return lambda rows: self.files.read(name, rows, (math.prod(row),))

    def tiles(self, suffix: str, dtypes: Collection[str], heights: Sequence[int], count: int = 1) -> Reader:
        """Of a tensor with `count` numbers for each tile of outputs, which has one of these heights."""
        grids = [(*self.stack, -(-self.outputs // height), count) for height in heights]
        name = self.take(suffix, dtypes, *grids, *[(count,)] * (self.outputs in heights))
        size = math.prod(self.files.tensors[name].shape)
        height = next((height for height, grid in zip(heights, grids, strict=True) if math.prod(grid) == size), None)

        def read(rows: slice) -> np.ndarray:
            matrix, output = np.divmod(np.arange(rows.start, rows.stop), self.outputs)
            tile = matrix * -(-self.outputs // height) + output // height if height else 0 * output
            return self.files.read(name, slice(tile[0], tile[-1] + 1), (count,))[tile - tile[0]]

        return read

    def groups(self, span: int) -> int:
        return -(-self.inputs // span) if span else 1

    def kind(self, suffix: str) -> Kind:
        """Of a floating-point tensor that has been taken."""
        return FLOAT_KINDS[self.files.tensors[self.name(suffix)].dtype]

    def check_order(self, suffix: str, span: int) -> None:
        """The tensor, if it is there, gives each input's group."""
        if self.info(suffix):
            groups = self.files.read(self.take(suffix, ["I32"], (self.inputs,)), row=())
            if not np.array_equal(groups, np.arange(self.inputs) // (span or self.inputs)):
                raise self.refusal(suffix, "puts the inputs in act-order, which is not supported")

    def stored(self, encoding: Encoding, codes: Reader, *factors: Reader) -> Stored:
        """It is named after the first tensor that was taken."""

        def read(rows: slice) -> Encoded:
            return Encoded(encoding, codes(rows), tuple(factor(rows) for factor in factors))

        return Stored(self.taken[0], self.shape, encoding, read)

    def refusal(self, suffix: str, problem: str) -> UserError:
        name = self.name(suffix)
        return UserError(f"The tensor {name} in {self.files.tensors[name].file} {problem}; {self._contents.advice}")


class Scheme(Protocol):
    """A frozen value: one way to store a quantised matrix."""

    @property
    def encoding(self) -> Encoding:
        """As far as the config tells."""
        ...

    def open(self, matrix: Matrix) -> Stored:
        """Checks the tensors' types and shapes."""
        ...


class Quantisation(NamedTuple):
    """What a config says. Libraries skip some modules without saying so, and then the files decide."""

    schemes: tuple[Scheme, ...]
    choose: Callable[[str], Scheme | None]  # From a module's full name, as transformers has it.


UNQUANTISED = Quantisation((), lambda module: None)


def all_but(scheme: Scheme, ignored: Callable[[str], object]) -> Quantisation:
    """For a library that leaves the head alone."""
    return Quantisation((scheme,), lambda module: None if module == HEAD or ignored(module) else scheme)


def any_of(settings: Config, patterns: Iterable[str]) -> Callable[[str], object]:
    """Whether a name starts with a match of one of these regular expressions."""
    try:
        compiled = [re.compile(pattern) for pattern in patterns]
    except re.error as error:
        raise UserError(f"A pattern of modules in {settings.origin} is malformed ({error}); correct it") from error
    return lambda name: any(pattern.match(name) for pattern in compiled)


def names_in(settings: Config, *keys: str) -> list[str]:
    names = [name for key in keys for name in settings.get(key, list, [])]
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"{' or '.join(keys)} in {settings.origin} must be a list of modules' names")
    return names


def not_converted(settings: Config) -> Callable[[str], object]:
    """As in transformers, each is a pattern for a module or its parent, or the end of a name."""
    names = names_in(settings, "modules_to_not_convert", "ignored_layers")
    return any_of(settings, (rf"(?:{name.lstrip('*')})(?:(?<=\.)|(?=\.|$))|.*{re.escape(name)}$" for name in names))


def span_of(settings: Config, size: object) -> int:
    """A group size as a factor's span."""
    if type(size) is not int or (size != -1 and (size < 1 or size % LEAST_SPAN)):
        raise unsupported(settings, f"groups of {size!r} weights", f"groups of a multiple of {LEAST_SPAN}")
    return max(size, 0)


def unsupported(settings: Config, what: str, instead: str) -> UserError:
    return UserError(f"{settings.origin} has {what}, which is not supported; use a release with {instead}")


def nibbles(packed: np.ndarray) -> np.ndarray:
    """Neighbouring inputs from each byte, the low half first."""
    pairs = packed.view(np.uint8).astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def across_outputs(words: np.ndarray, rows: slice, places: Sequence[int]) -> np.ndarray:
    """Some rows, from `words` [outputs / n, count] that each hold n outputs' numbers, at these `places` in turn."""
    count, bits = len(places), 32 // len(places)
    own = np.ascontiguousarray(words[rows.start // count : -(-rows.stop // count)]).view("<u4")
    numbers = np.empty((len(own), count, own.shape[1]), np.uint8)
    for output, place in enumerate(places):
        numbers[:, output] = own >> place * bits
    numbers &= 2**bits - 1
    return numbers.reshape(-1, own.shape[1])[rows.start % count :][: rows.stop - rows.start]


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
