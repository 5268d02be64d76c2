"""Where kohya's scripts for a full fine-tune differ from those for an adapter."""

from nbkit.importers.keys import Keys
from nbkit.importers.translation import Translation

ADAPTER_KEYS = "network_* unet_lr text_encoder_lr"
STOP = "stop_text_encoder_training"
# No script for an adapter has these.
_OWN_KEYS = f"train_text_encoder learning_rate_te* {STOP} block_lr fused_optimizer_groups blockwise_fused_optimizers"


def begin(run: Translation, text_learns: bool) -> None:
    """`text_learns` is the script's default. Under another adapter of the user's, the config is read as that."""
    if run.overrides.get("adapter", "none") != "none":
        return
    run.put(adapter="none", train_text_encoder=text_learns)
    if "adapter" not in run.overrides:
        run.notes.append('This is a full fine-tune. For a LoRA, pass adapter="lora" and a learning_rate.')
    if difference := run.record.kohya.full_difference:
        run.notes.append(difference)


def begin_if_told(run: Translation, keys: Keys) -> None:
    """A TOML may leave network_module to its command, so that lacking one does not make it a fine-tune's."""
    if keys.has_any(_OWN_KEYS) and not keys.has_any(ADAPTER_KEYS):
        is_dreambooth = STOP in keys or "learning_rate_te" in keys
        begin(run, is_dreambooth and run.record.kohya.full_trains_text_encoder)


def text_rates(run: Translation, keys: Keys, default: float) -> list[float]:
    """One for each text encoder that learns."""
    names = run.record.kohya.full_text_rates
    learns = keys.get("train_text_encoder", bool, run.settings.get("train_text_encoder"))
    stop = keys.get(STOP, int)
    if not (names and learns) or (stop is not None and stop <= 0):
        run.ignore(keys, *names)
        return []
    if stop and run.count("steps"):
        run.put(text_encoder_fraction=min(1.0, stop / run.count("steps")))
    elif stop:
        run.notes.append(f"Left out: {keys.name(STOP)}, as the steps are not counted yet. Set text_encoder_fraction.")
    rates = [keys.get(name, float, default) for name in names]
    if any(rates) and not all(rates):
        run.refuse("Training one text encoder alone", "trains both or neither", "train_text_encoder")
    return rates
