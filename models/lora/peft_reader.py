"""A PEFT folder as an `Adapter`. Every tensor is used or refused."""

import collections
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import ml_dtypes
import numpy as np
import safetensors
from etils import epath

from ...common.errors import UserError
from ...common.storage import explained
from ...kernels.formats.quantised import BITS
from ..hf.config import Config
from ..hf.tensor_files import parse_header
from ..weights.source import ModelSource
from ..weights.weight_formats import UNQUANTISED, WeightFormats
from .adapter import EXPERTS_DOWN, EXPERTS_GATE_UP, Adapter, BaseModel, Factors, Target, layer_targets
from .peft_config import CONFIG_FILE, FORMATS_PREFIX, TENSOR_FILE, PeftConfig
from .peft_experts import alternated, fuse_experts, unflatten_experts
from .peft_names import EXPERT_TARGETS, KEY_PREFIX, is_parameter, layer_prefix, module_spellings, peft_name

_KEY = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_IN_LAYER = re.compile(r"(?:(?:model|language_model)\.)*layers\.(\d+)\.(.+)")
_NOT_TEXT = re.compile(r"(model\.)?(vision_tower|embed_vision|audio_tower|embed_audio)\.")
_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class _StoredPair(NamedTuple):
    module: str  # Its path in the model.
    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank]


def read_peft_config(folder: epath.Path) -> Config:
    return Config.read(cast(Path, folder / CONFIG_FILE))


def peft_base_model(config: Config) -> BaseModel | None:
    if not (name := config.get("base_model_name_or_path", str, None)):
        return None
    revision = config.get("revision", str, None)
    is_real = revision != "unsloth" and not Path(name).is_dir()  # Unsloth signed its adapters in this field.
    return BaseModel(name, revision if is_real else None)


def read_peft(folder: epath.Path, origin: str, source: ModelSource) -> Adapter:
    config = read_peft_config(folder)
    return _PeftReader(config, origin, source).read(folder / TENSOR_FILE)


class _PeftReader:
    def __init__(self, config: Config, origin: str, source: ModelSource) -> None:
        self._config, self._origin, self._source = PeftConfig(config), origin, source
        self._base_model = peft_base_model(config)
        architecture = source.architecture
        self._targets = {layer: layer_targets(architecture, layer) for layer in range(len(architecture.layers))}
        self._factors: dict[tuple[int, str], Factors] = {}
        # These wait until every tensor has been seen.
        self._fused: list[tuple[int, str, _StoredPair]] = []
        self._separate: dict[tuple[int, str], dict[tuple[int, int], Factors]] = collections.defaultdict(dict)

    def read(self, file: epath.Path) -> Adapter:
        tensors, formats = _read_tensors(file)
        for pair in _pairs(tensors, file):
            # `all-linear` adapts Gemma's vision tower too, which training on text leaves at zero.
            if not _NOT_TEXT.match(pair.module) or pair.b.any():
                self._place(pair)
        self._add_fused()
        for (layer, name), separate in self._separate.items():
            self._add(layer, name, fuse_experts(separate, self._targets[layer][name]))
        self._check_complete(file)
        return Adapter(dict(sorted(self._factors.items())), self._origin, self._base_model, formats)

    def _place(self, pair: _StoredPair) -> None:
        match = _IN_LAYER.fullmatch(pair.module)
        if match is None:
            raise UserError(
                f"{self._origin} adapts {pair.module}, but only attention, MLPs, experts and routers are supported; "
                "merge the adapter with PEFT, and give the result to --model"
            )
        layer, module = int(match[1]), match[2]
        targets = self._targets.get(layer, {})
        for name, target in targets.items():
            if name not in EXPERT_TARGETS and module in module_spellings(self._source, layer, name):
                return self._add(layer, name, self._linear(pair, target))
        if EXPERTS_DOWN in targets and (
            self._place_fused(pair, layer, module) or self._place_separate(pair, layer, module)
        ):
            return None
        raise self._mismatch(f"adapts {pair.module}, which this model lacks")

    def _place_fused(self, pair: _StoredPair, layer: int, module: str) -> bool:
        """A key names the module but not its parameter. Their sizes tell the two apart in either orientation."""
        sizes, known = sorted((pair.a.shape[1], len(pair.b))), False
        for parameters in self._source.family.fused_experts:
            for name, parameter in zip(EXPERT_TARGETS, parameters, strict=True):
                owner, _, leaf = parameter.rpartition(".")
                target = self._targets[layer][name]
                known |= owner == module
                fits = sizes == sorted((target.inputs, target.outputs)) and not len(pair.a) % (target.experts or 1)
                if owner == module and fits:
                    self._fused.append((layer, name, pair._replace(module=f"{pair.module}.{leaf}")))
                    return True
        if known:
            raise self._misshapen(pair)
        return False

    def _place_separate(self, pair: _StoredPair, layer: int, module: str) -> bool:
        width, hidden, experts = self._targets[layer][EXPERTS_DOWN]
        number = re.search(r"\.(\d+)\.", module)
        if number is None or int(number[1]) >= (experts or 0):
            return False
        places = (EXPERTS_GATE_UP, 0), (EXPERTS_GATE_UP, 1), (EXPERTS_DOWN, 0)
        for spellings in self._source.family.separate_experts:
            for (name, block), spelling in zip(places, spellings, strict=True):
                if spelling.format(number[1]) == f"{module}.weight":
                    target = Target(width, hidden) if name == EXPERTS_DOWN else Target(hidden, width)
                    self._separate[layer, name][int(number[1]), block] = self._linear(pair, target)
                    return True
        return False

    def _linear(self, pair: _StoredPair, target: Target) -> Factors:
        if (pair.a.shape[1], len(pair.b)) != (target.inputs, target.outputs):
            raise self._misshapen(pair)
        weight = f"{pair.module}.weight"
        scale = self._config.scale(weight if self._config.targets_parameter(weight) else pair.module, len(pair.a))
        return Factors(pair.a, np.ascontiguousarray(pair.b.T), scale)

    def _add_fused(self) -> None:
        """Shapes show the orientation, except for a square matrix such as Granite's gate and up."""
        shown = {
            pair.a.shape[1] != self._targets[layer][name].inputs
            for layer, name, pair in self._fused
            if pair.a.shape[1] != len(pair.b)
        }
        alternating = self._source.family.alternating  # Its matrices lie as every release of PEFT has expected.
        unshown = not alternating and self._config.transposes_experts()
        transposed = shown.pop() if len(shown) == 1 else None if shown else unshown
        for layer, name, pair in self._fused:
            if transposed is None:
                raise UserError(
                    f"The orientation of the expert factors in {self._origin} is unclear, and it changed in PEFT "
                    f"0.19.1; set peft_version in {CONFIG_FILE} to the release that wrote them"
                )
            a, b = unflatten_experts(pair.a, pair.b, self._targets[layer][name].experts or 1, transposed)
            b = alternated(b, back=True) if alternating and name == EXPERTS_GATE_UP else b
            self._add(layer, name, Factors(a, b, self._config.scale(pair.module, a.shape[1])))

    def _add(self, layer: int, name: str, factors: Factors) -> None:
        if (layer, name) in self._factors:
            raise UserError(f"{self._origin} adapts {name} in layer {layer} twice; save one adapter at a time")
        self._factors[layer, name] = factors

    def _check_complete(self, file: epath.Path) -> None:
        """Some trainers have saved an adapter's config with its experts, but its tensors without them."""
        family = self._source.family
        for layer, targets in self._targets.items():
            for name in targets:
                parameter = layer_prefix(self._source, layer) + peft_name(self._source, layer, name)
                promised = is_parameter(family, name) and self._config.targets_parameter(parameter)
                if promised and (layer, name) not in self._factors:
                    raise self._mismatch(f"has {parameter} in its target_parameters, but no factors for it")
        if not self._factors:
            raise UserError(f"{file} holds no LoRA factors for the text model; save the adapter again")

    def _misshapen(self, pair: _StoredPair) -> UserError:
        return self._mismatch(f"has factors {pair.a.shape} and {pair.b.shape} for {pair.module}, which do not fit")

    def _mismatch(self, problem: str) -> UserError:
        base = self._base_model
        fix = f"--model={base.name}" if base and base.name != self._source.name else "the model it was made for"
        return UserError(f"{self._origin} {problem}; check that its files are whole, and use it with {fix}")


def _read_tensors(file: epath.Path) -> tuple[list[tuple[str, dict[str, Any]]], WeightFormats | None]:
    """And the formats of the weights that they were trained on, if the file tells."""
    with explained(f"Cannot read {file}", "if it is truncated or damaged, save or download it again"):
        tensors = safetensors.deserialize(content := file.read_bytes())
    metadata = parse_header(io.BytesIO(content)).get("__metadata__") or {}
    found = WeightFormats(*(metadata.get(FORMATS_PREFIX + name) for name in WeightFormats._fields))
    if found.expert_dtype not in (UNQUANTISED, *BITS) or not all(name.isprintable() for name in found if name):
        return tensors, None
    return tensors, found._replace(expert_dtype=None) if found.expert_dtype == UNQUANTISED else found


def _pairs(tensors: list[tuple[str, dict[str, Any]]], file: epath.Path) -> Iterator[_StoredPair]:
    halves: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, tensor in sorted(tensors, key=lambda item: item[0]):
        match = _KEY.fullmatch(key.removeprefix(KEY_PREFIX))
        if match is None or len(tensor["shape"]) != 2 or tensor["dtype"] not in _DTYPES:
            raise UserError(
                f"{file} holds {key}, which is not a floating-point LoRA matrix; "
                "merge the adapter with PEFT, and give the result to --model"
            )
        values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        halves[match[1]][match[2]] = values = values.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise UserError(f"{key} in {file} is not finite; use a checkpoint from before the training diverged")
    for module, pair in halves.items():
        if len(pair) < 2 or not 0 < len(pair["A"]) == pair["B"].shape[1]:
            raise UserError(f"{file} lacks a matching lora_A and lora_B for {module}; save the adapter again")
        # A module's second adapted parameter wraps its first, which becomes a `base_layer`.
        yield _StoredPair(module.replace(".base_layer", ""), pair["A"], pair["B"])
