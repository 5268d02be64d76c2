"""The many spellings of an adapter's keys. A key is a layer's name, and then that of a part such as `lora_A.weight`."""

import re

from nbkit.loading.layouts import rewritten, unwrapped

# Other spellings, each with the one that diffusers or ComfyUI reads today.
_SPELLINGS = {
    # XLabs names attention processors. 1 is the image's stream, and 2 the text's.
    r"^(?=(double|single)_blocks\.\d+\.processor\.)": "diffusion_model.",
    r"\.processor\.(qkv|proj)_lora1\.": r".img_attn.\1.lora.",
    r"\.processor\.(qkv|proj)_lora2\.": r".txt_attn.\1.lora.",
    r"\.processor\.qkv_lora\.": ".linear1_qkv.lora.",
    r"\.processor\.proj_lora\.": ".linear2.lora.",
    # So did diffusers before it used peft.
    r"\.self_attn\.to_(q|k|v|out)_lora\.": r".self_attn.\1_proj.lora.",
    r"\.(processor\.to_out(_lora)?|to_out_lora)(?=\.(up|down)\.)": ".to_out.0.lora",
    r"\.processor\.": ".",
    r"^net\.": "diffusion_model.",
    r"[._]lora(_linear_layer\.|\.|_)down\.": ".lora_A.",
    r"[._]lora(_linear_layer\.|\.|_)up\.": ".lora_B.",
    # A model's own state has the name of peft's adapter in each key.
    r"(\.lora_[AB])\.[^.]+\.(weight|bias)$": r"\1.\2",
    r"(\.(lokr|hada)_[wt][12](_[ab])?)\.[^.]+$": r"\1",
    r"(\.lora_[AB])$": r"\1.weight",
    r"\.(lora_magnitude_vector(\.[^.]+){0,2}|magnitude)$": ".lora_magnitude_vector.weight",
}
# These say only that a layer is the denoiser's, or what wrapped it.
_PREFIXES = re.compile(
    r"((lora_transformer|lora|lycoris|base_model|diffusion_model|model|module|net|pipe|dit|unet)[._]"
    r"|transformer(\.|_(?!blocks)))*"
)
# The rest apply once a name's dots are underscores.
_ENCODERS = re.compile(
    r"(text_encoders_)?(?P<name>te\d?|text_encoder(_\d)?|clip_[lgh]|t5(xxl)?|qwen[a-z\d]*(_[\d_]+b)?)_"
    r"|text_encoders_|(?=text_model_)"
)
_WITHIN_ENCODERS = re.compile(r"((transformer|base_model|model|language_model|text_model)_)*")
_ENDINGS = {r"to_out_0$": "to_out", r"add_qkv_proj$": "to_added_qkv", r"norm_scale$": "norm"}
# What only one layout's names have.
_LAYOUTS = {
    "the makers'": r"^((input|output|double|single)_)?blocks_|^middle_block_|^txtfusion_|attention_(qkv|out)$",
    "diffusers'": r"^(down|up|(single_)?transformer)_blocks_|^mid_block_|^text_fusion_|attention_to_",
}


def usual_key(key: str) -> str:
    return rewritten(unwrapped(key), _SPELLINGS)


def plain_name(layer: str) -> str:
    """What all spellings of a layer's name in one layout have in common."""
    name = _PREFIXES.sub("", layer, count=1).replace(".", "_")
    if not (encoder := _ENCODERS.match(name)):
        return rewritten(name, _ENDINGS)
    name, whose = _WITHIN_ENCODERS.sub("", name[encoder.end() :], count=1), encoder["name"] or ""
    # A T5 beside a CLIP is the second encoder to OneTrainer, and the third to sd-scripts.
    if name.startswith("encoder_block_"):
        return f"text_encoder_t5_{name}"
    number = whose[-1] if whose.startswith("te") and whose[-1].isdigit() else "2" if whose == "clip_g" else "1"
    return f"text_encoder_{number}_{name}"


def is_of_an_encoder(layer: str) -> bool:
    return plain_name(layer).startswith("text_encoder_")


def layout_of(layer: str) -> str | None:
    """Whose layout the name is in, if it shows. Only a model can match the names of one with those of the other."""
    name = plain_name(layer)
    return next((layout for layout, pattern in _LAYOUTS.items() if re.search(pattern, name)), None)
