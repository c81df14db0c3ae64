"""From a case with plain experts, the same case with experts in another format."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...kernels import packing
from ...kernels.backend import Backend
from ...kernels.formats.coded import Coded
from ...kernels.formats.coded.layout import Slot
from ...kernels.formats.quantised import BITS, Quantised
from .arrays import Case

PACKED, CODED = "packed", "coded"


def with_packed(case: Case, backend: Backend, name: str = "packed_ffn") -> Case:
    """`case`, whose second argument is the weights, with those packed. It must give the bits of unpacked ones."""
    operands, weights, *routing = case.arguments
    count, _, *sizes = weights.shape

    def kernel(operands: Any, packed: jax.Array, *rest: Any) -> Any:
        return case.kernel(operands, packing.Packed(packed, *sizes), *rest)

    def reference(operands: Any, packed: jax.Array, *rest: Any) -> Any:
        plain = Backend("xla", backend.platform)
        unpacked = packing.unpack(packed, jnp.arange(count), jnp.int32(count), *sizes, backend=plain)
        return case.kernel(operands, unpacked, *rest)

    arguments = operands, dataclasses.replace(weights, packed=True), *routing
    return Case(name, case.shape, kernel, reference, arguments, exact=True, stored=PACKED)


def with_quantised(name: str, case: Case, stored: str) -> Case:
    """`case`, whose second argument is the weights, with those quantised."""
    (operands, weights, *routing), bits = case.arguments, BITS[stored]

    def reading_words(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda operands, words, *rest: function(operands, Quantised(words, weights.shape[2], bits), *rest)

    arguments = operands, dataclasses.replace(weights, bits=bits), *routing
    kernel, reference = reading_words(case.kernel), reading_words(case.reference)
    return Case(name, f"{case.shape}, {stored}", kernel, reference, arguments, stored=stored)


def with_coded(name: str, case: Case, slots: Sequence[Slot]) -> Case:
    """`case`, whose second argument is the weights, with those coded as each of `slots` in turn."""
    operands, weights, *routing = case.arguments

    def reading_words(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda operands, words, *rest: [function(operands, each, *rest) for each in map(Coded, words, slots)]

    arguments = operands, [dataclasses.replace(weights, coded=slot) for slot in slots], *routing
    names = "+".join(dict.fromkeys(matrix.encoding.name for slot in slots for matrix in slot))
    kernel, reference = reading_words(case.kernel), reading_words(case.reference)
    return Case(name, f"{case.shape}, coded {names}", kernel, reference, arguments, stored=CODED)
