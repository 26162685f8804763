"""Small random draft models and MTP layers, and transformers' results on them."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm

from tests.models import save_family, truth

ONE_LAYER = {
    "deepseek_v3": {"first_k_dense_replace": 0},
    "glm4_moe": {"first_k_dense_replace": 0},
    "qwen3_next": {"full_attention_interval": 1, "mlp_only_layers": []},
    "qwen3_5_text": {"full_attention_interval": 1},
}


def save_noisy_copy(folder, model, noise=0.01):
    """A draft that is right more often than not."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    source, file = torch.Generator().manual_seed(0), Path(folder) / "model.safetensors"
    tensors = load_file(Path(model) / file.name)
    save_file(
        {k: v + noise * torch.randn(v.shape, generator=source) for k, v in tensors.items()}, file
    )
    return str(folder)


def save_with_mtp(folder, kind, **changes):
    """Returns the model, and a function that gives its MTP layer's logits after some tokens.

    transformers has no such layer, so it runs as the only layer of a model of its own.
    """
    model = save_family(folder / "model", kind, **changes)
    donor = save_family(
        folder / "donor", kind, seed=1, **changes | ONE_LAYER[kind] | {"num_hidden_layers": 1}
    )
    tensors = load_file(file := Path(model) / "model.safetensors")
    given, config = load_file(Path(donor) / file.name), truth(model).config
    hidden, offset = config.hidden_size, kind.startswith("qwen")
    layer, names = "mtp.layers.0", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
    if not offset:
        layer = f"model.layers.{config.num_hidden_layers}"
        names = ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
    token_scale, state_scale = 1 + 0.3 * torch.randn(2, hidden)
    projection = 0.2 * torch.randn(hidden, 2 * hidden)
    own = (
        token_scale - int(offset),
        state_scale - int(offset),
        projection,
        given["model.norm.weight"],
    )
    added = {
        f"{'mtp' if offset else layer}.{it}.weight": w for it, w in zip(names, own, strict=True)
    }
    added |= {k.replace("model.layers.0", layer): v for k, v in given.items() if ".layers.0." in k}
    target, layer_alone = truth(model), truth(donor).model
    save_file({k: v.clone() for k, v in (tensors | added).items()}, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)

    @torch.inference_mode()
    def mtp_logits(tokens, draft=()):
        ids, eps = torch.tensor([[*tokens, *draft]]), config.rms_norm_eps
        embedded = rms_norm(target.model.embed_tokens(ids[:, 1:]), [hidden], token_scale, eps)
        states = target.model(ids[:, : len(tokens) - 1]).last_hidden_state
        for _ in range(1 + len(draft)):
            parts = [embedded[:, : states.shape[1]], rms_norm(states, [hidden], state_scale, eps)]
            outputs = layer_alone(inputs_embeds=torch.cat(parts, -1) @ projection.T)
            states = torch.cat([states, outputs.last_hidden_state[:, -1:]], 1)
        return target.lm_head(states[0, -1])

    return model, mtp_logits
