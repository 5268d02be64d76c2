"""Each source of `data` is a concept: it is read, captioned and cropped under settings of its own."""

from nbkit.config.schema import Config, sources_of


def concepts_of(config: Config) -> list[Config]:
    """For each source, the run's settings with that source as `data`, and with its own from `concepts` applied."""
    own = {concept.data: concept.model_dump(exclude_none=True) for concept in config.concepts}
    return [
        config.model_copy(update={"data": location, "repeats": repeats} | own.get(location, {}))
        for location, repeats in sources_of(config)
    ]
