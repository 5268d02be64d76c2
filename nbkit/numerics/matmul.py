"""TRANSITIONAL: goes once pipeline.py no longer imports it."""

from nbkit.numerics.scaled_fp16 import ScaledFp16

scale_attention = ScaledFp16().prepare_attention
