"""Tiny checkpoints with a layer for multi-token prediction. The fixture script uses this too, so it imports no JAX."""

from .tiny import PROMPT, seeded_tensors, tiny_model

NAMES = "qwen3_5", "qwen3_5_dense", "qwen4", "glm", "deepseek"
DRAFTS, ANSWER_TOKENS, STRIDE, BIAS = 3, 14, 16, 50.0
# A prompt, and the tokens that its answer is biased to. With few, a layer of random weights is often right.
REQUESTS = (PROMPT[:29], (11, 12)), (PROMPT[30:], (40, 41, 42)), (PROMPT[3:18], ())


def with_drafter(name, model=None):
    """The config and tensors of a tiny model, and of a layer that is named as in its family's releases."""
    config, tensors = model or tiny_model(name)
    text = config.get("text_config", config)
    count, hidden = text["num_hidden_layers"], text["hidden_size"]

    def shapes_under(part):
        return {key.partition(part)[2]: x.shape for key, x in tensors.items() if part in key and "visual" not in key}

    if name.startswith("qwen"):
        key, prefix, own_prefix = "mtp_num_hidden_layers", "mtp.layers.0.", "mtp."
        own = {"pre_fc_norm_embedding": (hidden,), "pre_fc_norm_hidden": (hidden * text.get("hc_count", 1),)}
        if "hc_count" in text:
            own |= dict.fromkeys(["fc_embedding", "fc_hidden"], (hidden, hidden))
            gate = shapes_under("hyper_connection_mixer")
            own |= {f"hyper_connection_mixer{part.removesuffix('.weight')}": shape for part, shape in gate.items()}
        else:
            own |= {"fc": (hidden, 2 * hidden), "norm": (hidden,)}
    else:
        key, prefix = "num_nextn_predict_layers", (own_prefix := f"model.layers.{count}.")
        own = {"eh_proj": (hidden, 2 * hidden), **dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (hidden,))}
        own |= dict.fromkeys(["embed_tokens", "shared_head.head"], (text["vocab_size"], hidden))
    shapes = {prefix + part: shape for part, shape in shapes_under(f".layers.{count - 1}.").items()}
    shapes |= {f"{own_prefix}{part}.weight": shape for part, shape in own.items()}
    config = config | ({"text_config": text | {key: 1}} if "text_config" in config else {key: 1})
    return config, tensors | seeded_tensors(config, shapes)
