"""A transformers quantizer that loads gpt-oss's experts in MXFP4 and leaves them so. This file imports transformers.

While the checkpoint loads, each layer of experts has uint8 parameters under the checkpoint's own names, so transformers
converts nothing. Each pair then becomes one `PrequantizedWeight`, under the name that the model and PEFT know.
"""

from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from swiglu.mxfp4 import BLOCK, BLOCK_BYTES
from swiglu.patching import patch, prequantized
from swiglu.patching.prequantized import SUFFIXES
from swiglu.patching.transformers_internals import BIASES, WEIGHTS
from swiglu.torch_internals import is_dtensor

METHOD = "swiglu_mxfp4"  # "mxfp4" stays with transformers' own quantizer, so other loads are as they were.

# transformers keeps a checkpoint's integer dtype, and leaves a parameter that the checkpoint lacks uninitialised. So
# one that still has this dtype was not loaded.
NOT_LOADED = torch.int8


class Mxfp4Config(transformers.Mxfp4Config):
    """transformers takes only the loading attributes from a caller's config, and only if its class has this name."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.quant_method = METHOD

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quant_method": METHOD, "dequantize": False}


@register_quantizer(METHOD)
class Mxfp4Quantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        if not self.pre_quantized:
            raise ValueError(
                "swiglu.mxfp4_config() is for checkpoints that are in MXFP4 already, and this one is not: "
                "load it without that, and call swiglu.patch(model, mxfp4=True)"
            )
        # The model's config holds this object, and what it saves must load without this package.
        quantization_config.quant_method = transformers.Mxfp4Config().quant_method

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "experts in MXFP4 cannot be offloaded: give a device_map that has only GPUs, or only the CPU"
            )

    def _experts(self, model: nn.Module) -> dict[str, Any]:
        skipped = self.quantization_config.modules_to_not_convert
        modules = {name: module for name, module in model.named_modules() if isinstance(module, GptOssExperts)}
        return {name: module for name, module in modules.items() if should_convert_module(name, skipped)}

    def _process_model_before_weight_loading(self, model: nn.Module, **kwargs: Any) -> None:
        if not (layers := self._experts(model)):
            raise ValueError(f"swiglu.mxfp4_config() loads gpt-oss's experts, and {type(model).__name__} has none")
        for experts in layers.values():
            for name in WEIGHTS:
                # A meta tensor stays, as a plain attribute, since transformers' initialisation looks for it.
                stack = getattr(experts, name).detach()
                delattr(experts, name)
                setattr(experts, name, stack)
                count, width, out = stack.shape
                scales = (count, out, width // BLOCK)
                for suffix, shape in zip(SUFFIXES, ((*scales, BLOCK_BYTES), scales), strict=True):
                    empty = torch.empty(shape, dtype=NOT_LOADED, device="meta")
                    experts.register_parameter(name + suffix, nn.Parameter(empty, requires_grad=False))

    def _process_model_after_weight_loading(self, model: nn.Module, **kwargs: Any) -> nn.Module:
        layers = self._experts(model)
        for prefix, experts in layers.items():
            if any(map(is_dtensor, experts.parameters())):
                raise ValueError("experts in MXFP4 cannot be sharded: load them without tensor or expert parallelism")
            for name, bias_name in zip(WEIGHTS, BIASES, strict=True):
                _put_together(experts, name, f"{prefix}.{name}")
                # Each bias goes back behind its stack, since an optimiser's saved state goes by the parameters' order.
                bias = getattr(experts, bias_name)
                delattr(experts, bias_name)
                setattr(experts, bias_name, bias)
            prequantized.add_hooks(experts)
        report = patch(model)
        for name, experts in layers.items():
            if name in report.left or not experts.swiglu.mxfp4:
                raise ValueError(f"the kernels cannot run {name} in MXFP4: {(report.patched | report.left)[name]}")
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> nn.Module:
        # The default is the config's dtype, which a cast leaves stale and `save_pretrained` turns into a string.
        return super().dequantize(model, dtype or model.dtype)

    def _dequantize(self, model: nn.Module, dtype: torch.dtype) -> nn.Module:
        for module in model.modules():
            for weight in prequantized.weights_of(module).values():
                weight.data = weight.to(dtype)
                weight.restore()
        return model


def _put_together(experts: nn.Module, name: str, key: str) -> None:
    blocks, scales = parts = [getattr(experts, name + suffix) for suffix in SUFFIXES]
    for suffix, part in zip(SUFFIXES, parts, strict=True):
        if part.dtype is NOT_LOADED:
            raise ValueError(f"the checkpoint's config says MXFP4, but it has no uint8 tensor {key}{suffix}")
        delattr(experts, name + suffix)
    setattr(experts, name, prequantized.as_weight(key, blocks, scales, like=getattr(experts, name)))
