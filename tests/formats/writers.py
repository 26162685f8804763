"""Has outside tools quantise a model. It runs in their environment: `writers.py MODEL OUT NAME...`.

Each name gets two folders: `OUT/NAME/quantized`, and `OUT/NAME/dequantized`, which holds the values
that the tool itself gives the rounded weights.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUPS = {"strategy": "group", "group_size": 32}
CALIBRATION = {"dataset": ["Why is the sky blue? " * 4], "nsamples": 1, "seqlen": 32}
AUTO_ROUND = {  # (scheme, format, options)
    "fp8 by block": ("FP8_BLOCK", "fp8", {}),
    "compressed-tensors W8A8": ("INT8", "llm_compressor", {}),
    "compressed-tensors FP8 by block": ("FP8_BLOCK", "llm_compressor", {}),
    "compressed-tensors W4A16": ("W4A16", "llm_compressor", {}),
    "MXFP4": ("MXFP4", "llm_compressor", {}),
    "NVFP4": ("NVFP4", "llm_compressor", CALIBRATION),
    "GPTQ": ("W4A16", "auto_gptq", {}),
    "GPTQ with zero points": ("W4A16", "auto_gptq", {"sym": False, "group_size": 32}),
    "GPTQ in 8 bits": ("W8A16", "auto_gptq", {}),
    "AWQ": ("W4A16", "auto_awq", {"sym": False}),
    "auto-round": ("W4A16", "auto_round", {"disable_model_free": True}),
}
COMPRESSED_TENSORS = {  # the weights' arguments
    "compressed-tensors FP8 by tensor": {"type": "float", "strategy": "tensor"},
    "compressed-tensors FP8 by channel": {"type": "float", "strategy": "channel"},
    "compressed-tensors int4 with zero points": {"num_bits": 4, "symmetric": False} | GROUPS,
    "compressed-tensors int8 with zero points": {"symmetric": False, "strategy": "channel"},
}
MODELOPT = {"ModelOpt FP8": "FP8_DEFAULT_CFG", "ModelOpt NVFP4": "NVFP4_DEFAULT_CFG"}
NAMES = [*AUTO_ROUND, *COMPRESSED_TENSORS, *MODELOPT, "GPTQ with activation order"]


def with_auto_round(model, out, scheme, format, options):
    from auto_round import AutoRound

    for name, written_as in {"quantized": format, "dequantized": "fake"}.items():
        rounding = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "amp": False}
        tool = AutoRound(model, scheme=scheme, **rounding, **options)
        tool.quantize_and_save(str(out / "scratch"), format=written_as)
        (config,) = (out / "scratch").rglob("config.json")
        config.parent.rename(out / name)
    config = json.loads((path := out / "dequantized" / "config.json").read_text())
    config.pop("quantization_config", None)
    path.write_text(json.dumps(config))


@torch.no_grad()
def with_compressed_tensors(folder, out, weights):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, plain = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            groups = module.weight.view(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            module.weight_scale.copy_(scale)
            module.weight_zero_point.copy_(zero)
            rounded = quantization.fake_quantize(module.weight, scale, zero, scheme.weights)
            plain.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out / "quantized")
    compressor.update_config(out / "quantized")
    plain.save_pretrained(out / "dequantized")
    copy_tokenizer(folder, out)


def with_activation_order(model, out):
    """auto-round writes no activation order, but its GPTQ layer runs one: this shuffles one in."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    with_auto_round(model, out, *AUTO_ROUND["GPTQ with zero points"])
    files = [out / name / "model.safetensors" for name in ("quantized", "dequantized")]
    packed, plain = map(load_file, files)
    for module in [name.removesuffix(".g_idx") for name in packed if name.endswith(".g_idx")]:
        rows, inputs = plain[f"{module}.weight"].shape
        torch.manual_seed(0)  # Projections of one input share its order, as in real checkpoints.
        packed[f"{module}.g_idx"] = packed[f"{module}.g_idx"][torch.randperm(inputs)]
        layer = QuantLinear(4, 32, inputs, rows, bias=False)
        for part in ("qweight", "qzeros", "scales", "g_idx"):
            setattr(layer, part, packed[f"{module}.{part}"])
        layer.scales = layer.scales.float()
        plain[f"{module}.weight"] = layer(torch.eye(inputs)).T.contiguous()
    for tensors, file in zip((packed, plain), files, strict=True):
        save_file(tensors, file, {"format": "pt"})
    config = json.loads((path := out / "quantized" / "config.json").read_text())
    config["quantization_config"]["desc_act"] = True
    path.write_text(json.dumps(config))


@torch.no_grad()
def with_modelopt(folder, out, recipe):
    from modelopt.torch import export, quantization
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model, plain = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    quantization.quantize(
        model, getattr(quantization, recipe), lambda it: it(torch.arange(64)[None])
    )
    export.export_hf_checkpoint(model, export_dir=out / "quantized")
    tensors = load_file(out / "quantized" / "model.safetensors")
    for name, module in plain.named_modules():
        if name.endswith("_proj"):
            codes, scale = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
            if global_scale := tensors.get(f"{name}.weight_scale_2"):
                values = NVFP4QTensor(module.weight.shape, torch.float32, codes).dequantize(
                    scale=scale, double_scale=global_scale, block_sizes={-1: 16}
                )
            else:
                values = FP8QTensor(module.weight.shape, torch.float32, codes).dequantize(
                    scale=scale
                )
            module.weight.copy_(values)
    plain.save_pretrained(out / "dequantized")
    copy_tokenizer(folder, out)


def copy_tokenizer(folder, out):
    for name in ("quantized", "dequantized"):
        AutoTokenizer.from_pretrained(folder).save_pretrained(out / name)


def write(model, out, name):
    if name in AUTO_ROUND:
        with_auto_round(model, out, *AUTO_ROUND[name])
    elif name in COMPRESSED_TENSORS:
        with_compressed_tensors(model, out, COMPRESSED_TENSORS[name])
    elif name in MODELOPT:
        with_modelopt(model, out, MODELOPT[name])
    else:
        with_activation_order(model, out)


if __name__ == "__main__":
    model, out, *names = sys.argv[1:]
    for name in names:
        write(model, Path(out, name), name)
