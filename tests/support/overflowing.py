"""Tiny models whose activations exceed fp16's limit, as the trained models' do."""

import re

from safetensors.torch import load_file, save_file

# By the layers' names. The first kind feeds the second, which writes to the residual stream.
GAINS = {
    r"to_v|add_v_proj|net\.0\.proj|proj_mlp|ff\.up|w3|img_mlp\.proj": 2**10,
    r"to_out(\.0)?|to_add_out|net\.2|\d\.proj_out|linear_out|ff\.down|w2|img_mlp\.out": 2**12,
}


def make_overflow(folder):
    (file,) = folder.glob("transformer/*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    in_blocks = [name for name in tensors if not name.startswith("text_fusion")]
    for pattern, gain in GAINS.items():
        tensors |= {name: tensors[name] * gain for name in in_blocks if re.search(rf"({pattern})\.weight$", name)}
    save_file(tensors, file, {"format": "pt"})
    return folder
