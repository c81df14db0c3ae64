"""Counts what a program's Pallas kernels move and multiply, by running their control flow on real indices.

Pallas's interpreters would take hours at a real model's size. This runs only the integer arithmetic that decides which
copies and products happen, and adds up the size of each: the blocks of a grid's pipeline, DMAs, TMA and `cp.async`
copies, and a GPU thread's own loads and stores. It reads JAX's internal form of a kernel, so it may need mending for
a new JAX.
"""

import dataclasses
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_KERNELS = ("pallas_call", "mpmd_map")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "run_scoped", "run_state")
_READS, _WRITES = ("get", "load"), ("swap", "store")
_COPIES = ("dma_start", "copy_gmem_to_smem", "copy_smem_to_gmem")
_INLINE_COPIES = ("cp_async", "_copy")  # The names that we and Tokamax give the functions that issue `cp.async`.
_SCALAR: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge", "xor")
    },
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda x: not x if isinstance(x, bool) else ~x,
    "max": max,
    "min": min,
    "div": lambda a, b: int(a / b) if b else 0,
    "rem": lambda a, b: int(math.fmod(a, b)) if b else 0,
    "sign": lambda x: (x > 0) - (x < 0),
    "shift_left": operator.lshift,
    "clamp": lambda low, x, high: min(max(x, low), high),
    "select_n": lambda which, *cases: cases[which],
}

type _Values = dict[Any, Any]  # Of a jaxpr's variables: Python scalars, NumPy arrays, or None if unknown.
type _Step = Callable[[_Values], None]


class Uncountable(Exception):
    """A kernel's control flow depends on something that is not worked out here."""


class Stretch(NamedTuple):
    """The matrix products between two branches of a kernel's text."""

    flops: int  # In the text.
    executed_flops: int


class KernelCount(NamedTuple):
    call: Any  # The jaxpr's equation.
    bytes_moved: int  # To and from device memory, whether or not a cache would hold them.
    stretches: list[Stretch]


def count_transfers(jaxpr: Any, arguments: Sequence[np.ndarray | None]) -> list[KernelCount]:
    """For each kernel that the jaxpr calls. `arguments` has the values of its index arrays, and None for the rest."""
    calls: list[Any] = []

    @jax.jit
    def index_operands() -> list[list[Any]]:
        found: list[list[Any]] = []
        pairs = zip(jaxpr.invars, arguments, strict=True)
        _trace_outside(jaxpr, [_zeros(var) if value is None else value for var, value in pairs], calls, found)
        return found

    found = jax.device_get(index_operands())
    return [_Kernel().count(call, operands) for call, operands in zip(calls, found, strict=True)]


def _trace_outside(jaxpr: Any, arguments: Sequence[Any], calls: list[Any], found: list[list[Any]]) -> list[Any]:
    """Traces the program with zeros for its kernels' results. XLA then drops all that their indices do not need."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))
    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, [_read(values, var) for var in eqn.invars]
        if name in _KERNELS:
            calls.append(eqn)
            found.append([x if _is_index(var) else None for var, x in zip(eqn.invars, inputs, strict=True)])
            results = [_zeros(var) for var in eqn.outvars]
        elif name in _CALLS:
            results = _trace_outside(_bodies(eqn)[0], inputs, calls, found)
        else:
            results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
            results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return [_read(values, var) for var in jaxpr.outvars]


def _zeros(var: Any) -> jax.Array:
    return jnp.zeros(var.aval.shape, var.aval.dtype)


def _read(values: _Values, var: Any) -> Any:
    if isinstance(var, core.Literal):
        return np.asarray(var.val).item() if values.get(_Kernel) and not np.ndim(var.val) else var.val
    return values.get(var) if isinstance(var, core.Var) else var


def _is_index(var: Any) -> bool:
    return str(getattr(var.aval, "dtype", "")) in ("int32", "int8", "bool")


def _space(aval: Any) -> str:
    return str(getattr(aval, "memory_space", "")).lower()


def _in_device_memory(aval: Any) -> bool:
    return any(space in _space(aval) for space in ("any", "hbm", "gmem"))


def _bodies(eqn: Any) -> list[Any]:
    values = itertools.chain.from_iterable(x if isinstance(x, tuple) else [x] for x in eqn.params.values())
    return [value for value in values if hasattr(value, "eqns")]


def _new_scratch(var: Any) -> np.ndarray | None:
    return np.zeros(var.aval.shape, np.int64) if _is_index(var) and "smem" in _space(var.aval) else None


class _View(NamedTuple):
    """A reference and its transforms, whose leaves are a jaxpr's variables."""

    ref: Any
    transforms: Sequence[Any]

    def size(self) -> tuple[int, list[Any]]:
        """Its bytes, as a constant and the variables to multiply it by."""
        itemsize = self.ref.aval.dtype.itemsize
        factors = [itemsize, *self.ref.aval.shape]
        for transform in self.transforms:
            if hasattr(transform, "indices"):
                factors = [itemsize, *(index.size for index in transform.indices if hasattr(index, "stride"))]
            elif hasattr(transform, "dtype"):
                itemsize = jnp.dtype(transform.dtype).itemsize
        return math.prod(x for x in factors if isinstance(x, int)), [x for x in factors if not isinstance(x, int)]

    def locate(self, values: _Values) -> np.ndarray | None:
        """The part of an index array that it shows, as a view that can be written to."""
        array = values.get(self.ref)
        for transform in self.transforms:
            if array is None or not hasattr(transform, "indices"):
                return None
            where = []
            for index, length in zip(transform.indices, array.shape, strict=True):
                sliced = hasattr(index, "stride")
                start = _read(values, index.start if sliced else index)
                if start is None:
                    return None
                where.append(
                    slice(start, start + _read(values, index.size)) if sliced else min(max(start, 0), length - 1)
                )
            array = array[*where, ...]
        return array


def _views(eqn: Any) -> list[_View]:
    """The references that an instruction reads or writes, the source first."""
    name, inputs, params = eqn.primitive.name, eqn.invars, eqn.params
    if name == "dma_start":
        refs = params["tree"].unflatten(inputs)[:2]
        return [_View(getattr(ref, "ref", ref), getattr(ref, "transforms", ())) for ref in refs]
    if name in _COPIES:
        source, target = params["src_transforms_treedef"], params["dst_transforms_treedef"]
        rest = inputs[2 + params.get("has_barrier", False) :]
        leaves = rest[: source.num_leaves], rest[source.num_leaves :][: target.num_leaves]
        return [_View(inputs[0], source.unflatten(leaves[0])), _View(inputs[1], target.unflatten(leaves[1]))]
    if name == "inline_mgpu":
        transforms = params["pytree_ref_transforms"].unflatten(inputs[params["pytree_args"].num_leaves :])
        return [_View(inputs[0], transforms[0]), _View(inputs[1], transforms[1])]
    return [_View(inputs[0], params["tree"].unflatten(inputs[1 + (name in _WRITES) :]))]


class _Transfer(NamedTuple):
    """It moves `constant` bytes times each of `factors`, or if `rows` is set, for each of those that is in range."""

    constant: int
    factors: Sequence[Any] = ()
    rows: Any = None
    row_limit: int = 0


def _transfer(eqn: Any, updated: Collection[Any]) -> _Transfer | None:
    name = eqn.primitive.name
    if name == "inline_mgpu" and eqn.params["mgpu_fn"].__name__ in _INLINE_COPIES:
        size, _ = _views(eqn)[1].size()
        if eqn.params["pytree_args"].num_leaves == 2:
            return _Transfer(size)
        source, _, rows = eqn.invars[:3]
        return _Transfer(size // rows.aval.size, (), rows, source.aval.shape[0])
    if name in _COPIES or (name in _READS + _WRITES and not _is_index(eqn.invars[0])):
        for view in _views(eqn):
            if _in_device_memory(view.ref.aval) or view.ref.aval in updated:
                constant, factors = view.size()
                return _Transfer(constant, [*factors, *eqn.invars[-1:] * eqn.params.get("has_user_predicate", 0)])
    return None


def _stores_index(eqn: Any) -> bool:
    return eqn.primitive.name in _WRITES and _is_index(eqn.invars[0]) and "smem" in _space(eqn.invars[0].aval)


def _variables(atoms: Any) -> set[Any]:
    return {atom for atom in atoms if isinstance(atom, core.Var)}


class _Program(NamedTuple):
    """The steps of a jaxpr that count something, or that such a step or a wanted result depends on."""

    jaxpr: Any
    steps: list[_Step]
    inputs: list[bool]  # Which of its arguments they use.

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        values: _Values = dict(zip(self.jaxpr.invars, arguments, strict=False))
        values[_Kernel] = True
        for step in self.steps:
            step(values)
        return [_read(values, var) for var in self.jaxpr.outvars]


@dataclasses.dataclass
class _Kernel:
    totals: Counter[Any] = dataclasses.field(default_factory=Counter)  # "bytes", and the flops run in each stretch.
    text: dict[Any, int] = dataclasses.field(default_factory=dict)  # The flops of each product, by stretch and place.
    grid: dict[Any, int] = dataclasses.field(default_factory=dict)  # Positions, by axis name or number.
    # The types of the arrays that it writes in place. They lie in device memory, but name no memory, as registers do.
    updated: Collection[Any] = ()
    stores: int = 0

    def count(self, call: Any, operands: list[Any]) -> KernelCount:
        (jaxpr,) = _bodies(call)
        if call.primitive.name == "mpmd_map":
            self.updated = {var.aval for var in jaxpr.invars[: len(operands)] if _space(var.aval) == "none"}
        program = self._build(jaxpr, [], (), (), 1)
        if call.primitive.name == "pallas_call":
            self._run_grid(call.params["grid_mapping"], program, operands)
        else:
            self._run_mesh(call.params["meshes"][0].shape, program, operands)
        flops: Counter[Any] = Counter()
        for (stretch, _), each in self.text.items():
            flops[stretch] += each
        return KernelCount(call, self.totals["bytes"], [Stretch(flops[key], self.totals[key]) for key in sorted(flops)])

    def _run_mesh(self, shape: dict[str, int], program: _Program, operands: list[Any]) -> None:
        for position in itertools.product(*map(range, shape.values())):
            self.grid.update(zip(shape, position, strict=True))
            program([*operands, *map(_new_scratch, program.jaxpr.invars[len(operands) :])])

    def _run_grid(self, mapping: Any, program: _Program, operands: list[Any]) -> None:
        """Pallas moves a block whenever its index differs from the last step's."""
        bounds, operands = iter(operands), operands[mapping.num_dynamic_grid_bounds :]
        sizes = [size if isinstance(size, int) else int(next(bounds)) for size in mapping.grid]
        scalars = [np.array(operand) for operand in operands[: mapping.num_index_operands]]
        arguments = [*scalars, *map(_new_scratch, program.jaxpr.invars[len(scalars) :])]
        blocks = [block for block in mapping.block_mappings if not _in_device_memory(block.block_aval)]
        maps = [self._build(b.index_map_jaxpr, [True] * len(b.index_map_jaxpr.outvars), (), (), 1) for b in blocks]
        held: list[Any] = [None] * len(blocks)
        for position in itertools.product(*map(range, sizes)):
            self.grid = dict(enumerate(position))
            indices = [index_map([*position, *scalars]) for index_map in maps]
            for block, index, last in zip(blocks, indices, held, strict=True):
                self.totals["bytes"] += (index != last) * block.block_aval.size * block.block_aval.dtype.itemsize
            held = indices
            program(arguments)

    def _build(self, jaxpr: Any, wanted: Sequence[bool], place: tuple[int, ...], stretch: Any, copies: int) -> _Program:
        """`place` is the path to the jaxpr in the kernel, and `copies` how often unrolling repeats its text."""
        stretches = []
        for index, eqn in enumerate(jaxpr.eqns):
            stretches.append(stretch)
            if eqn.primitive.name in ("cond", "while", "scan") and not _is_unrolled(eqn):
                stretch = (*place, index + 1)
        needed, steps = _variables(itertools.compress(jaxpr.outvars, wanted)), []
        for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
            results = [var in needed for var in eqn.outvars]
            for step, inputs in self._steps(eqn, results, (*place, index), stretches[index], copies):
                steps.append(step)
                needed |= _variables(inputs)
        return _Program(jaxpr, steps[::-1], [var in needed for var in jaxpr.invars])

    def _steps(
        self, eqn: Any, wanted: list[bool], place: tuple[int, ...], stretch: Any, copies: int
    ) -> Iterator[tuple[_Step, Sequence[Any]]]:
        """The instruction's step and the variables that it reads, if it matters."""
        name = eqn.primitive.name
        if name in (*_CALLS, "cond", "while", "scan"):
            if name in _CALLS:
                run, used, matters = self._call(eqn, wanted, place, stretch, copies)
            else:
                run, used, matters = (self._cond if name == "cond" else self._loop)(eqn, wanted, place, stretch, copies)
            if matters or any(wanted):
                inputs = [var if use else None for var, use in zip(eqn.invars, used, strict=False)]
                yield (
                    (
                        lambda values: values.update(
                            zip(eqn.outvars, run([_read(values, x) for x in inputs]), strict=False)
                        )
                    ),
                    inputs,
                )
        elif name == "mpmd_map":  # A GPU's warps each run it, and the text tells them apart.
            program, shape = self._build(_bodies(eqn)[0], [], place, stretch, copies), eqn.params["meshes"][0].shape
            inputs = [var if use else None for var, use in zip(eqn.invars, program.inputs, strict=False)]
            yield (lambda values: self._run_mesh(shape, program, [_read(values, var) for var in inputs])), inputs
        elif _bodies(eqn) and eqn.effects:
            raise Uncountable(f"it uses {name}")
        elif transfer := _transfer(eqn, self.updated):
            yield (lambda values: self._move(transfer, values)), [*transfer.factors, transfer.rows]
        elif name == "dot_general":
            (summed, _), _ = eqn.params["dimension_numbers"]
            flops = 2 * eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)
            self.text[stretch, place] = flops * copies
            yield (lambda _: self.totals.update({stretch: flops})), []
        elif _stores_index(eqn):
            (view,) = _views(eqn)
            yield (lambda values: self._store(view.locate(values), _read(values, eqn.invars[1]))), eqn.invars
        elif any(wanted) and all(map(_is_index, eqn.outvars)):
            compute = self._arithmetic(eqn)
            yield (lambda values: values.__setitem__(eqn.outvars[0], compute(values))), eqn.invars

    def _move(self, transfer: _Transfer, values: _Values) -> None:
        factors = [_known(_read(values, var)) for var in transfer.factors]
        if transfer.rows is not None:
            factors.append(int((_known(values[transfer.rows]) < transfer.row_limit).sum()))
        self.totals["bytes"] += transfer.constant * math.prod(factors)

    def _store(self, target: np.ndarray | None, value: Any) -> None:
        self.stores += 1
        if target is not None:
            target[...] = _known(value)

    def _arithmetic(self, eqn: Any) -> Callable[[_Values], Any]:
        name, result = eqn.primitive.name, eqn.outvars[0].aval

        def unwrap(value: Any) -> Any:
            return value if value is None or result.shape else np.asarray(value).item()

        if name in ("program_id", "axis_index"):
            return lambda _: self.grid[eqn.params.get("axis", eqn.params.get("axis_name"))]
        if name in _READS:
            (view,) = _views(eqn)
            return lambda values: unwrap(view.locate(values))
        if name in ("multiple_of", "layout_cast"):
            return lambda values: _read(values, eqn.invars[0])
        function = None if result.shape else _SCALAR.get(name)
        if name == "convert_element_type" and not result.shape:
            function = bool if result.dtype == bool else int

        def compute(values: _Values) -> Any:
            inputs = [_read(values, var) for var in eqn.invars]
            if any(value is None for value in inputs):
                return None
            if function:
                return function(*inputs)
            typed = (np.asarray(value, var.aval.dtype) for value, var in zip(inputs, eqn.invars, strict=True))
            return unwrap(np.asarray(eqn.primitive.bind(*typed, **eqn.params)))

        return compute

    def _call(self, eqn: Any, wanted: list[bool], place: tuple[int, ...], stretch: Any, copies: int) -> Any:
        (jaxpr,) = _bodies(eqn)
        if eqn.primitive.name != "run_scoped":
            program = self._build(jaxpr, wanted, place, stretch, copies)
            return program, program.inputs, bool(program.steps)
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        scratch = jaxpr.invars[len(eqn.invars) :]
        program = self._build(jaxpr, wanted, place, stretch, copies)
        return (lambda inputs: program([*inputs, *map(_new_scratch, scratch)])), program.inputs, bool(program.steps)

    def _cond(self, eqn: Any, wanted: list[bool], place: tuple[int, ...], _: Any, copies: int) -> Any:
        branches = [self._build(body, wanted, (*place, i), (*place, i), copies) for i, body in enumerate(_bodies(eqn))]
        used = [True, *map(any, zip(*(branch.inputs for branch in branches), strict=True))]
        return (lambda inputs: branches[_known(inputs[0])](inputs[1:])), used, any(x.steps for x in branches)

    def _loop(self, eqn: Any, wanted: list[bool], place: tuple[int, ...], stretch: Any, copies: int) -> Any:
        """A `while`, or a `scan` with nothing to scan over, which is how Pallas writes a loop of fixed length."""
        params, carried = eqn.params, len(eqn.outvars)
        length, tests = params.get("length"), params.get("cond_nconsts", 0)
        if any(
            x.primitive.name == "cond" and _only_patches(x) for x in (params.get("body_jaxpr") or params["jaxpr"]).eqns
        ):
            return None, [], False
        test = None if length is not None else self._build(params["cond_jaxpr"], [True], place, stretch, 1)
        if test:
            wanted = list(map(operator.or_, wanted, test.inputs[tests:]))
        stretch, copies = (stretch, copies * params["length"]) if _is_unrolled(eqn) else ((*place, 0), copies)
        while True:
            body = self._build(params.get("body_jaxpr") or params["jaxpr"], wanted, (*place, 0), stretch, copies)
            constants = len(body.inputs) - carried
            if wanted == (wanted := list(map(operator.or_, wanted, body.inputs[constants:]))):
                break
        seen: dict[Any, Any] = {}

        def run(inputs: list[Any]) -> list[Any]:
            """Most runs of an inner loop differ only in addresses, which nothing here reads, so they are remembered."""
            key = (
                self.stores,
                *(x if not isinstance(x, np.ndarray) else x.tobytes() if x.size < 512 else id(x) for x in inputs),
            )
            if key not in seen:
                outer, self.totals, carry = self.totals, Counter(), inputs[tests + constants :]
                for _ in itertools.count() if length is None else range(length):
                    if test and not _known(test([*inputs[:tests], *carry])[0]):
                        break
                    carry = body([*inputs[tests : tests + constants], *carry])
                seen[key], self.totals = (carry, self.totals), outer
            self.totals.update(seen[key][1])
            return seen[key][0] if remembers else seen.pop(key)[0]

        remembers = not _asks_position(body.jaxpr)
        used = [*(test.inputs[:tests] if test else []), *body.inputs[:constants], *wanted]
        return run, used, bool(body.steps)


def _only_patches(eqn: Any) -> bool:
    """Whether a branch writes a packed expert's exception to shared memory. How many there are is not known here."""
    functions = (x.params.get("mgpu_fn") for body in _bodies(eqn) for x in body.eqns)
    return any(function and function.__name__ == "store_one" for function in functions)


def _is_unrolled(eqn: Any) -> bool:
    unroll = eqn.params.get("unroll", 1)
    return eqn.primitive.name == "scan" and (unroll in (0, eqn.params["length"]) or unroll is True)


def _asks_position(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name in ("program_id", "axis_index") or any(map(_asks_position, _bodies(eqn)))
        for eqn in jaxpr.eqns
    )


def _known(value: Any) -> Any:
    if value is None:
        raise Uncountable("its control flow depends on values that are not worked out")
    return value
