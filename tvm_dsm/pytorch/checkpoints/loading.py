"""Loads a checkpoint through transformers' hook for quantisers. Its arrays say which layers are quantised, and how."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import safetensors
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.moe import _default_apply_gate
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...errors import FormatError
from .layouts import Arrays, Layout
from .modules import QuantisedExperts, QuantisedLinear
from .schemes import declared_layouts

_METHOD = "tvm_dsm"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "I8": "int8"}
_DTYPES |= {"I32": "int32", "I64": "int64"}
# We round neither the activations nor the cache, and a layer knows its shape.
_UNUSED = r"((input|output)_(scale|zero_point)|activation_scale|[kqv]_scale|kv_scale|weight_shape)$"
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def load(name: Any, model_class: Any, **options: Any) -> Any:
    places = {key: options[key] for key in options.keys() & {"revision", "cache_dir", "token", "subfolder"}}
    places |= {key: options[key] for key in options.keys() & {"local_files_only", "trust_remote_code"}}
    config = copy.deepcopy(options.pop("config", None)) or transformers.AutoConfig.from_pretrained(name, **places)
    if stored := getattr(config, "quantization_config", None):
        declared_layouts(stored)  # before the weights are downloaded
        config.quantization_config = {"quant_method": _METHOD, "stored": stored}
    return (model_class or transformers.AutoModelForCausalLM).from_pretrained(name, config=config, **options)


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, stored: dict[str, Any], quant_method: str) -> None:
        self.stored, self.quant_method = stored, quant_method


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable, is_compileable = False, True

    def is_serializable(self) -> bool:
        return False

    def update_weight_conversions(self, conversions: list[Any]) -> list[Any]:
        """Quantised experts are loaded one by one, under their own names."""
        return [each for each in conversions if not (self._experts and _merges_experts(each))]

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Sequence[str], **_: Any) -> None:
        self._layouts, self._experts = declared_layouts(self.quantization_config.stored), dict[str, Any]()
        stored, modules = _arrays_by_module(model, checkpoint_files), dict(model.named_modules())
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _UNUSED}
        for name, module in modules.items():
            if isinstance(module, torch.nn.Linear) and _is_quantised(stored.get(name, {})):
                model.set_submodule(name, self._linear(name, stored.pop(name), *module.weight.shape))
            elif names := next(
                (own for own in _PROJECTIONS if _is_quantised(stored.get(f"{name}.0.{own[0]}", {}))), ()
            ):
                if not isinstance(module, torch.nn.ModuleList):
                    self._experts[name] = module
                    model.set_submodule(name, self._expert_list(name, module, names, stored))
        for name in (name for name, arrays in stored.items() if _is_quantised(arrays)):
            raise FormatError(f"{name} is quantised, and is neither a linear layer nor an expert that we read.")

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for name, module in model.named_modules():
            if isinstance(module, QuantisedLinear):
                module.settle(name)
        while self._experts:
            name, old = self._experts.popitem()
            projections = [list(each.values()) for each in model.get_submodule(name)]
            model.set_submodule(name, QuantisedExperts(name, projections, old.act_fn).eval())

    def _linear(self, name: str, arrays: Arrays, n: int, k: int) -> QuantisedLinear:
        own = {key: each for key, each in arrays.items() if key != "bias"}
        fitting = [layout for layout in self._layouts if _fits(layout, own, n, k)]
        if not fitting:
            found = ", ".join(f"{key} {each.dtype} {list(each.shape)}" for key, each in own.items())
            raise FormatError(f"{name} has {found}. That is no layout of {k} -> {n} that the checkpoint declares.")
        if len({_meaning(each, n, k) for each in fitting}) > 1:
            raise FormatError(f"{name} fits several of the layouts that the checkpoint declares: {fitting}.")
        return QuantisedLinear(n, k, fitting[0], own, arrays.get("bias"))

    def _expert_list(self, name: str, old: Any, names: Sequence[str], stored: dict[str, Any]) -> torch.nn.Module:
        is_usual = getattr(type(old), "_apply_gate", None) is _default_apply_gate and old.has_gate
        if not is_usual or old.has_bias or old.is_transposed:
            raise FormatError(f"{name} is a {type(old).__name__}, whose quantised experts we do not read.")
        count, width, hidden = old.down_proj.shape
        shapes = dict(zip(names, [(hidden, width), (hidden, width), (width, hidden)], strict=True))

        def expert(own: str) -> torch.nn.Module:
            linear = {
                e: self._linear(f"{own}.{e}", stored.pop(f"{own}.{e}", {}), *shape) for e, shape in shapes.items()
            }
            return torch.nn.ModuleDict(linear)

        return torch.nn.ModuleList(expert(f"{name}.{i}") for i in range(count))


def _arrays_by_module(model: Any, files: Sequence[str]) -> dict[str, dict[str, torch.Tensor]]:
    """With no values, and under the model's names."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    found, modules, prefix = dict[str, Any](), dict(model.named_modules()), f"{model.base_model_prefix}."
    for path in files:
        if not str(path).endswith(".safetensors"):
            raise FormatError(f"{path} is no safetensors file.")
        with safetensors.safe_open(path, "pt") as file:
            for key in (each for each in file.keys() if not re.search(_UNUSED, each)):  # noqa: SIM118
                array, (owner, _, name) = file.get_slice(key), rename_source_key(key, renamings, [])[0].rpartition(".")
                owner = next(
                    (each for each in (owner, prefix + owner, owner.removeprefix(prefix)) if each in modules), owner
                )
                dtype = getattr(torch, _DTYPES.get(array.get_dtype(), "uint8"))
                found.setdefault(owner, {})[name] = torch.empty(array.get_shape(), dtype=dtype, device="meta")
    return found


def _is_quantised(arrays: Arrays) -> bool:
    is_narrow = any(each.itemsize == 1 and each.ndim > 1 and "weight" in key for key, each in arrays.items())
    return is_narrow or any(key in ("qweight", "scales") or re.search("_(packed|scale(_inv)?)$", key) for key in arrays)


def _fits(layout: Layout, arrays: Arrays, n: int, k: int) -> bool:
    """An axis of 1 may be left out."""
    spec = layout.spec(n, k)
    return spec.keys() == arrays.keys() and all(
        arrays[key].dtype in dtypes and arrays[key].squeeze().shape == tuple(e for e in shape if e > 1)
        for key, (dtypes, shape) in spec.items()
    )


def _meaning(layout: Any, n: int, k: int) -> tuple[int, ...]:
    """Layouts with the same arrays can differ only in their groups."""
    block = getattr(layout, "block", None) or (1, layout.group)
    return tuple(min(size or length, length) for size, length in zip(block, (n, k), strict=True))


def _merges_experts(conversion: Any) -> bool:
    return isinstance(conversion, WeightConverter) and any("experts" in each for each in conversion.source_patterns)
