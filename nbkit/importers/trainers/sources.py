from nbkit.importers.sources import namesake  # noqa: F401
