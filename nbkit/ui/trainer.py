"""`nbkit.Trainer`: the training loop, with the listener that suits where it runs."""

from nbkit.config import Config
from nbkit.training import trainer
from nbkit.ui.kernel import notebook_shell
from nbkit.ui.listeners import NotebookListener, TerminalListener


class Trainer(trainer.Trainer):
    """Trains the run that `config` describes, carrying on from the newest checkpoint in its `output`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, NotebookListener() if notebook_shell() else TerminalListener())
