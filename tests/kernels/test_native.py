import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagedmoe.kernels import expert_train
from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.expert_ffn import expert_ffn
from pagedmoe.kernels.expert_ffn.groups import combine, group_by_expert
from pagedmoe.kernels.expert_ffn.routed import start_ffn, start_mixing
from pagedmoe.kernels.expert_train.arrays import Backward, Forward, Inputs
from pagedmoe.kernels.formats.coded import Coded
from pagedmoe.kernels.formats.packed import encode
from pagedmoe.kernels.formats.quantised import Quantised
from pagedmoe.kernels.formats.quantised.encode import quantise, quantise_in_numpy
from pagedmoe.kernels.linear import by_head, linear
from pagedmoe.kernels.linear.matrix import Dense
from pagedmoe.kernels.miss_copy import Copies, miss_copy
from pagedmoe.kernels.native import library
from pagedmoe.kernels.numerics import FP8, GELU_TANH, SILU
from pagedmoe.kernels.plans import Plan
from pagedmoe.kernels.sampling import choose
from pagedmoe.models.machine.backends import choose_backend
from pagedmoe.models.weights.expert_reading import read_ahead, stack_expert
from pagedmoe.models.weights.source import open_model
from support import indexed_cases, sampling_cases
from support.encodings import ENCODINGS, coded_slots
from support.kernel_cases import GROUP_SIZES, assert_close, check_expert_ffn, check_paged_attention
from support.quantised import decoded
from support.train_kernel_cases import check_expert_train

BF16 = jnp.bfloat16


def cpu_backend():
    return choose_backend("cpu", "", open_model("granite-3.1-1b-a400m").architecture, BF16)


@pytest.fixture(scope="module")
def native():
    backend = cpu_backend()
    if "no C++ compiler" in backend.reason:
        pytest.skip(backend.reason)
    assert backend.name == "native", backend.reason
    return backend


def all_expert_kernels(native, rng, sizes, width, hidden):
    """A function from weights to the results of serving and of both training passes."""
    ids, table = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), jnp.int32(rng.permutation(len(sizes)))
    groups = jax.jit(group_by_expert, static_argnums=(1, 2))(ids[:, None], len(sizes), 8)
    real = np.asarray(groups.row_tokens)[..., None] < len(ids)
    arrays = [(real * rng.normal(size=(*real.shape[:2], size))).astype(BF16) for size in (hidden, width)]

    @jax.jit
    def run(weights):
        wide, narrow = map(jnp.asarray, arrays)
        inputs, options = Inputs(wide, narrow, -narrow), {"activation": SILU, "backend": native}
        return (
            expert_ffn(wide, weights, table, groups, wide, **options),
            expert_train.forward(inputs, weights, table, groups, Forward(wide, narrow), **options),
            expert_train.backward(
                inputs, -wide, narrow, weights, table, groups, Backward(wide, *[narrow] * 4), **options
            ),
        )

    return run


class TestValues:
    @pytest.mark.parametrize(("group", "budget", "fp8"), [(4, 24, False), (3, 100, True)])
    def test_indexed_attention(self, native, group, budget, fp8):
        """Around the budget, with odd counts of keys, and with several chunks of keys and of groups."""
        sizes = indexed_cases.SIZES._replace(group=group, budget=budget)
        given = indexed_cases.drawn([0, 1, *range(group * budget - 2, group * budget + 6), 1300], sizes, fp8=fp8)
        actual, expected = (indexed_cases.attended(x, *given, sizes) for x in (native, Backend("reference", "cpu")))
        assert_close(actual, expected.astype(np.float32), BF16)

    def test_indexed_attention_of_queries_that_share_a_sequence(self, native):
        """A prompt that passes the budget, one that passes a chunk of groups, and padding."""
        queries, rows = indexed_cases.drawn([*range(85, 105), *range(1010, 1045), 600, 0, 0])
        queries = queries._replace(owners=np.int32([0] * 20 + [1] * 35 + [0] * 3))
        actual, expected = (indexed_cases.attended(x, queries, rows) for x in (native, Backend("reference", "cpu")))
        assert_close(actual, expected.astype(np.float32), BF16)

    @pytest.mark.parametrize(
        ("sizes", "width", "hidden", "activation"),
        [
            (GROUP_SIZES["empty"], 32, 32, SILU),
            (GROUP_SIZES["single_row"], 704, 1056, GELU_TANH),
            (GROUP_SIZES["skewed"], 96, 4128, SILU),  # More rows than one run takes.
        ],
        ids=str,
    )
    def test_expert_ffn(self, native, sizes, width, hidden, activation):
        check_expert_ffn(native, sizes, width=width, hidden=hidden, dtype=BF16, activation=activation)

    @pytest.mark.parametrize("activation", [SILU, GELU_TANH])
    def test_expert_passes(self, native, activation):
        check_expert_train(native, GROUP_SIZES["skewed"], width=96, hidden=288, dtype=BF16, activation=activation)

    @pytest.mark.parametrize(
        ("heads", "kv_heads", "head_size", "window"), [(4, 2, 64, None), (3, 1, 32, 40), (50, 1, 512, 300)]
    )
    def test_paged_attention(self, native, heads, kv_heads, head_size, window):
        lengths = [(1, 700), (0, 0), (30, 270), (1, 1), (5, 5)]
        check_paged_attention(
            native, lengths, heads=heads, kv_heads=kv_heads, head_size=head_size, dtype=BF16, window=window
        )

    def test_paged_attention_reads_an_fp8_cache(self, native):
        lengths = [(1, 300), (30, 47)]
        check_paged_attention(native, lengths, heads=4, kv_heads=2, head_size=64, dtype=BF16, kv_dtype=FP8)

    @pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 32, 1), (7, 96, 1027), (203, 1056, 70)])
    def test_linear_and_its_gradient(self, native, tokens, inputs, outputs):
        rng = np.random.default_rng(0)
        shapes = (tokens, inputs), (3, outputs, inputs), (tokens, outputs)
        x, stack, d_out = (rng.normal(size=shape).astype(BF16) for shape in shapes)
        x[tokens // 2 :] = x[-1]  # As padding is, after a row that differs only at its end.
        x[: tokens // 2][-1:, :-1] = x[-1, :-1]

        @jax.jit
        def run(x, stack, d_out):
            out, pull_back = jax.vjp(lambda x: linear(x, Dense(stack, 2), native), x)
            return out, *pull_back(d_out)

        out, d_x = run(x, stack.view(np.uint16), d_out.astype(np.float32))
        assert_close(out, x.astype(float) @ stack[2].astype(float).T, jnp.float32)
        assert_close(d_x, d_out.astype(float) @ stack[2].astype(float), BF16)
        np.testing.assert_array_equal(linear(x[-1:], Dense(stack.view(np.uint16), 2), native), out[-1:])

    @pytest.mark.parametrize(("vocabulary", "valid_ids", "columns"), [(2003, 1990, 3), (64, 64, 1)])
    def test_sampling_chooses_the_tokens_of_xla(self, native, vocabulary, valid_ids, columns):
        logits, settings, *tables = given = sampling_cases.drawn(400, columns, vocabulary)
        run = jax.jit(choose, static_argnums=(4, 5))
        (tokens, totals), expected = (
            jax.device_get(run(*given, valid_ids, x)) for x in (native, Backend("xla", "cpu"))
        )
        counts = (settings.lanes < len(tables[0]))[:, None] & (np.pad(settings.drafts, ((0, 0), (1, 0))) >= 0)
        np.testing.assert_array_equal(tokens[counts], expected[0][counts])
        np.testing.assert_allclose(totals[counts], expected[1][counts], rtol=1e-6)
        assert (tokens != logits.argmax(2))[counts].mean() > 0.2 and not tokens[~counts].any()

    @pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
    def test_sampling_gives_a_token_in_range_and_no_total_for_faulty_logits(self, native, fault):
        logits, settings, *tables = sampling_cases.drawn(60, 1, 100)
        logits[::2], logits[1::2, :, 5] = fault, np.nan
        tokens, totals = jax.device_get(choose(logits, settings, *tables, 90, native))
        assert ((tokens >= 0) & (tokens < 90)).all() and np.isnan(totals[settings.lanes < len(tables[0])]).all()

    @pytest.mark.parametrize("back", [False, True])
    @pytest.mark.parametrize(("tokens", "outputs"), [(1, range(18)), (300, range(18, 88)), (5, range(3, 10))], ids=str)
    def test_products_by_head(self, native, tokens, outputs, back):
        rng = np.random.default_rng(0)
        stack = rng.normal(size=(2, 3, 88, 512)).astype(BF16)
        x = rng.normal(size=(tokens, 3, len(outputs) if back else 512)).astype(BF16)
        matrix, own = Dense(jnp.asarray(stack.view(np.uint16)).reshape(2, -1, 512), 1), stack[1][:, outputs]
        expected = np.einsum("tqo,qoi->tqi" if back else "tqi,qoi->tqo", x.astype(float), own.astype(float))
        assert_close(by_head(jnp.asarray(x), matrix, outputs, back, native), expected, jnp.float32)

    def test_a_row_has_the_same_bits_among_any_number_of_others(self, native):
        """The counts cross every choice of loop order, in both products."""
        rng = np.random.default_rng(0)
        x, d_out, stack = (rng.normal(size=shape).astype(BF16) for shape in ((40, 96), (40, 134), (134, 96)))

        @jax.jit
        def run(x, d_out):
            def first(rows):
                out, pull_back = jax.vjp(lambda x: linear(x, Dense(stack.view(np.uint16)[None]), native), x[:rows])
                return out, *pull_back(d_out[:rows])

            return [first(rows) for rows in (1, 5, 11, 13, 29, 40)]

        *fewer, most = run(x, d_out.astype(np.float32))
        for results in fewer:
            for result, whole in zip(results, most, strict=True):
                np.testing.assert_array_equal(result, np.asarray(whole)[: len(result)])

    @pytest.mark.parametrize(("width", "hidden"), [(64, 128), (192, 288)])
    def test_the_packer_gives_the_words_of_numpys(self, native, width, hidden):
        rng, shape, packs = np.random.default_rng(0), (3, width, hidden), []
        for outliers in (0, 5, 17, 60, 200, 256, 300, 2000):
            exponents = rng.integers(241, size=(3, width, 1)) + rng.integers(rng.integers(1, 17), size=shape)
            bits = (rng.integers(2**16, size=shape) & 0x807F | exponents << 7).astype(np.uint16)
            bits[0, 0], bits[0, 1] = 0, 0xFFFF
            rows = width - 1 - rng.integers(1 + outliers // 20, size=outliers) % 64  # Some get a search for a base.
            bits[2, rows, rng.integers(hidden, size=outliers)] = rng.integers(2**16, size=outliers)
            expected = encode.pack_in_numpy(bits)
            np.testing.assert_array_equal(encode.pack(bits), expected, strict=True)
            packs.append(expected is not None)
        assert packs[0] and not packs[-1]

    @pytest.mark.parametrize("bits", [8, 4])
    def test_the_quantiser_gives_the_words_of_numpys(self, native, bits):
        rng, shape = np.random.default_rng(0), (3, 64, 512)
        expert = (rng.standard_t(3, shape).clip(-60, 60) + rng.integers(-2, 3, 512)) * 2.0 ** rng.integers(-30, 5, 512)
        expert[..., 0], expert[..., 1], expert[0, :, 2] = 0, -3, 1e-39
        words = quantise(expert := expert.astype(BF16), bits)
        for matrix, actual in zip(expert.view(np.uint16), words, strict=True):
            quantise_in_numpy(matrix, bits, expected := np.zeros_like(actual))
            np.testing.assert_array_equal(actual, expected)

    @pytest.mark.parametrize(("bits", "width", "hidden"), [(8, 96, 288), (4, 160, 1056)])
    def test_quantised_experts_give_the_bits_of_their_weights(self, native, bits, width, hidden):
        """The experts' rows cross every choice between registers and the buffer."""
        rng, sizes = np.random.default_rng(0), [1, 2, 0, 3, 4, 13, 50]
        words = np.array([quantise(rng.normal(0, 0.1, (3, width, hidden)).astype(BF16), bits) for _ in sizes])
        plain = np.array([decoded(expert, width, bits) for expert in words]).astype(BF16).view(np.uint16)
        run = all_expert_kernels(native, rng, sizes, width, hidden)
        actual, expected = (run(weights) for weights in (Quantised(words, width, bits), plain))
        jax.tree.map(np.testing.assert_array_equal, actual, expected)

    @pytest.mark.parametrize("name", ENCODINGS)
    def test_a_coded_matrix_and_its_gradient(self, native, name):
        """Rows of whole numbers up to 127 lose nothing in rounding, and the first two meet the largest sums."""
        (matrix,), words, values = coded_slots("cpu", [(name, 1061, 288)], 2)
        rng, weights = np.random.default_rng(0), values[1][0].astype(float)
        x, d_out = rng.integers(-127, 128, (27, 288)), rng.normal(size=(27, 1061)).astype(BF16)
        x[:, ::32], x[0], x[1] = 127, 127, -127
        x = (x * 2.0 ** rng.integers(-3, 3, (27, 9)).repeat(32, 1)).astype(BF16)

        @jax.jit
        def run(x, words):
            def product(x):
                return linear(x, Dense(words[:, 0], 1, (matrix,)), native)

            out, pull_back = jax.vjp(product, x)
            return out, *pull_back(d_out.astype(np.float32)), [product(x[:rows]) for rows in (1, 2, 8)]

        out, d_x, fewer = run(x, words)
        floats = name in ("FP8", "bfloat16")
        assert_close(out, x.astype(float) @ (weights.astype(BF16) if floats else weights).astype(float).T, jnp.float32)
        assert_close(d_x, d_out.astype(float) @ weights, BF16)
        for some in fewer:
            np.testing.assert_array_equal(some, np.asarray(out)[: len(some)])

    def test_a_serving_step_mixes_as_xla_groups_and_combines(self, native):
        """In two waves, with a padding token and an expert that none chooses."""
        rng, plan = np.random.default_rng(0), Plan("dispatched", 8)
        ids = np.int32([rng.permutation(5)[:3] for _ in range(20)] + [[6] * 3])
        x, weights = (rng.normal(size=shape).astype(BF16) for shape in ((21, 64), (6, 3, 32, 64)))
        tables, gates = np.int32([[3, -1, 0, -1, -1, 1], [-1, 5, -1, 2, 4, -1]]), np.float32(rng.random((21, 3)))

        @jax.jit
        def run(x, weights, ids, tables):
            groups = group_by_expert(ids, 6, plan.block_rows)
            by_xla = *start_ffn(x, groups, plan, SILU, native), lambda out: combine(out, gates, groups)
            both = start_mixing(x, ids, jnp.asarray(gates), 6, plan, SILU, native), by_xla
            return [end(step(weights, tables[1], step(weights, tables[0], out))) for step, out, end in both]

        actual, expected = run(x, weights.view(np.uint16), ids, tables)
        assert_close(actual, np.asarray(expected, float), BF16)
        assert expected[:-1].all() and not actual[-1].any()

    def test_rounding_keeps_a_row_of_zeros_and_a_nan(self, native):
        (matrix,), words, _ = coded_slots("cpu", [("Q4_K", 32, 64)], 1)
        x = np.zeros((2, 64), BF16)
        x[1, 40] = np.nan
        out = linear(x, Dense(words[:, 0], 0, (matrix,)), native)
        assert not out[0].any() and np.isnan(out[1]).all()

    @pytest.mark.parametrize("names", [("Q4_K", "Q8_0", "Q6_K"), ("FP8", "NVFP4", "bfloat16")], ids="+".join)
    def test_coded_experts_are_close_to_their_weights(self, native, names):
        rng, sizes, width, hidden = np.random.default_rng(0), [1, 2, 0, 3, 13, 50], 96, 288
        shapes = (width, hidden), (width, hidden), (hidden, width)
        slot, words, values = coded_slots("cpu", [(n, *shape) for n, shape in zip(names, shapes, strict=True)], 6)
        plain = np.array([[gate, up, down.T] for gate, up, down in values]).astype(BF16).view(np.uint16)
        run = all_expert_kernels(native, rng, sizes, width, hidden)
        for actual, expected in zip(*(jax.tree.leaves(run(w)) for w in (Coded(words, slot), plain)), strict=True):
            assert_close(actual, np.asarray(expected, float), BF16)

    @pytest.mark.parametrize(("width", "dtype"), [(96, BF16), (40, BF16), (96, np.float32)])
    def test_experts_are_stacked_in_order_from_views(self, native, width, dtype):
        matrices = np.random.default_rng(0).normal(size=(9, 3, 128, 128)).astype(dtype)
        views = [[gate[:width, :64], up[:width, :64], down[:64, 1 : width + 1]] for gate, up, down in matrices]

        def stack(view):
            stack_expert(view, expert := np.ones((3, 128, 64), BF16))
            return expert

        for expert, (gate, up, down) in zip(read_ahead(stack, views, 1), views, strict=True):
            np.testing.assert_array_equal(expert[:, :width], np.stack([gate, up, down.T]).astype(BF16))
            assert not expert[:, width:].any()

    def test_miss_copy_changes_only_its_targets(self, native):
        experts = np.random.default_rng(0).integers(2**16, size=(6, 3, 96, 512), dtype=np.uint16)
        pinned = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
        copies = Copies(np.array([5, 2, 1], np.int32), np.array([0, 3, 1], np.int32), np.int32(2))
        expected = np.zeros_like(experts[:4])
        run = jax.jit(lambda *args: miss_copy(*args, backend=native))
        slots = run(jax.device_put(experts, pinned), expected.copy(), copies)
        expected[[0, 3]] = experts[[5, 2]]
        np.testing.assert_array_equal(slots, expected)


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", library.instruction_sets()[1:])
def test_values_with_older_instruction_sets(instruction_set):
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestValues"]
    environment = os.environ | {"PAGEDMOE_CPU_KERNELS": instruction_set}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ({"PATH": "", "CXX": ""}, "no C++ compiler"),
        ({"CXX": "false"}, "false exited with status 1"),
        (
            {"CXX": "sh -c 'echo ld: No space left >&2; echo collect2: error: ld returned 1 >&2; exit 1'"},
            "status 1: ld: No space left",
        ),
        ({"CXX": "no-such-compiler"}, "no-such-compiler"),
        ({"PAGEDMOE_CPU_KERNELS": "xla"}, "PAGEDMOE_CPU_KERNELS"),
    ],
)
def test_the_xla_path_runs_instead_and_says_why(environment, reason, monkeypatch, tmp_path):
    for name, value in (environment | {"PAGEDMOE_CACHE": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    backend = cpu_backend()
    assert backend.name == "xla"
    assert reason in str(backend)
    assert not list(tmp_path.rglob("*.so"))


def test_a_matrix_whose_inputs_fill_no_whole_vectors_goes_to_xla_and_is_refused_by_the_kernel(native):
    flash = open_model("qwen3.8-flash-next").architecture
    assert choose_backend("cpu", "", flash, BF16).family("linear") == "native"
    backend = choose_backend("cpu", "", dataclasses.replace(flash, streams=flash.streams._replace(rank=16)), BF16)
    assert (backend.name, backend.family("linear")) == ("native", "xla") and "attention_gate.up: 16" in backend.reason
    with pytest.raises(ValueError, match="16 is no multiple of 32"):
        linear(jnp.ones((2, 16), BF16), Dense(jnp.ones((1, 32, 16), jnp.uint16)), native)
