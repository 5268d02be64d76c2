"""A laboratory for the quality of a LoRA. `docs/good-lora.md` has the method and the results."""
