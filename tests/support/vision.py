"""Drawn photos of a toy, and tiny models to look at them."""

from random import Random

import torch
import transformers
from PIL import Image, ImageDraw

ORANGE = (245, 140, 30)
PLACES = [(245, 245, 245), (40, 170, 70), (25, 25, 30), (150, 150, 150), (245, 215, 40), (90, 200, 210)]


def toy_box(number):
    """Each number is another place, in a picture of 128 x 96."""
    left, top = 16 + number % 3 * 24, 18 + number // 3 * 9
    return left, top, left + 48, top + 42


def toy(number, floor=None, wall=None, colour=(60, 60, 220)):
    floor = floor or PLACES[number]
    image = Image.new("RGB", (128, 96), wall or floor)
    image.paste(floor, (0, 64, 128, 96))
    ImageDraw.Draw(image).rounded_rectangle(toy_box(number), 6, colour)
    return image


def scene(seed):
    """Detailed all over, as a photo is."""
    return Image.frombytes("RGB", (7, 7), Random(seed).randbytes(147)).resize((300, 200), Image.Resampling.BICUBIC)


def tiny_dino(folder):
    """With random weights and no positions, a patch's features follow its colour."""
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
    config.image_size = 16
    model = transformers.Dinov2Model(config)
    model.embeddings.position_embeddings.data.zero_()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "BitImageProcessor"}')
    return folder


def tiny_sam(folder):
    torch.manual_seed(0)
    backbone = transformers.Sam2HieraDetConfig(
        hidden_size=4,
        embed_dim_per_stage=[4, 8, 16, 32],
        num_attention_heads_per_stage=[1, 1, 1, 1],
        blocks_per_stage=[1, 1, 1, 1],
        image_size=[256, 256],
    )
    vision = transformers.Sam2VisionConfig(
        backbone_config=backbone,
        backbone_channel_list=[32, 16, 8, 4],
        backbone_feature_sizes=[[64, 64], [32, 32], [16, 16]],
        fpn_hidden_size=32,
    )
    config = transformers.Sam2Config(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 32, "image_size": 256},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 16, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
    )
    transformers.Sam2Model(config).save_pretrained(folder)
    return folder
