"""`nbkit.Trainer`: the training loop, with the display that suits where it runs, and any trackers."""

from nbkit.config.schema import Config, require_config
from nbkit.training import trainer
from nbkit.training.events import Event, Report
from nbkit.training.gallery import Gallery
from nbkit.ui.gallery import RunGallery
from nbkit.ui.kernel import is_interactive
from nbkit.ui.screen import screen
from nbkit.ui.trackers import TrackerListener


class Trainer(trainer.Trainer):
    """Trains the run that `config` describes, carrying on from the newest checkpoint in its `output`."""

    def __init__(self, config: Config) -> None:
        require_config(config)
        display = screen()
        listeners: list[Report] = [
            display,
            *(TrackerListener(name, config, display) for name in dict.fromkeys(config.trackers)),
        ]

        def report(event: Event) -> None:
            for listener in listeners:
                listener(event)

        super().__init__(config, report, is_interactive())

    @property
    def gallery(self) -> Gallery:
        """Every sample of the run so far, earlier runtimes included."""
        return RunGallery.of(super().gallery, self, self._folder.path, self._history)
