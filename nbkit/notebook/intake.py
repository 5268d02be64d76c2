"""Gives the shown run photos and captions. Photos for a started run make a new one, which the user can take back."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from nbkit import demo
from nbkit.config import Config
from nbkit.data import captions, drops, uploads
from nbkit.data.tables import as_list
from nbkit.data.uploaded_captions import has_waiting_captions, keep_uploaded, names_any, read_captions
from nbkit.errors import Error, some_of
from nbkit.notebook import runs
from nbkit.notebook.draft import OF_ONE_RUN, Change, Draft, EarlyCaptions
from nbkit.notebook.sources import with_source, without_missing_classes, without_sources
from nbkit.storage.inputs import exists, is_upload

# A run with new photos leaves these settings behind: the sources', and the subject's unless typed since it trained.
_OF_SOURCES = ("data", "repeats", "concepts")
_OF_SUBJECT = {"trigger", "placeholders", "sample_prompts", "class_prompt", "class_data", "start_from", "masks"}
_OF_SUBJECT |= {"references", "image_column", "caption_column", "data_subset"}


class Upload:
    """The files that were chosen together, from the first one's arrival until `finish`."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.notes: list[str] = []
        self.refusals: list[str] = []
        # The photos' names, by digest.
        self._arrived: dict[str, str] = {}
        # The missing sources that its photos stand for.
        self._outdated: list[str] = []
        # Captions wait for the end, because the upload's own photos have the first claim on them.
        self._captions: list[tuple[str, Path]] = []
        # So do photos that the run had already, each with that run. If others make a new run, they belong there too.
        self._known: list[tuple[str, Path, Path]] = []
        # Once a trainer has used an album, it must not change.
        if draft.album and any(str(draft.album) in as_list(run.config.data) for run in draft.runs.summaries()):
            draft.album = None

    def add(self, name: str, content: Path) -> None:
        """It deletes `content` when it is done with it."""
        with self._noting_refusal():
            if not (photos := uploads.check_upload(name, content)):
                return self._captions.append((name, content))
            is_new = self._add_photos(name, content)
            self._arrived |= photos
            if not is_new:
                return self._known.append((name, content, self._draft.folder))
        content.unlink()

    def finish(self) -> None:
        draft, texts = self._draft, dict[str, str]()
        for name, content, run in self._known:
            with self._noting_refusal():
                if run == draft.folder or not self._add_photos(name, content):
                    self.notes.append(f"{draft.name} already has {name}.")
            content.unlink()
        for name, content in self._captions:
            with self._noting_refusal():
                found = read_captions(name, content, draft.config_for_photos())
                uploads.store(draft.runs.path, name, content)
                texts |= found
            content.unlink()
        if texts or self._arrived:
            with self._noting_refusal():
                self.notes += _settle(draft, texts, self._arrived, self._outdated)

    def _add_photos(self, name: str, content: Path) -> bool:
        """An image or a zip. Returns False if the run has it already."""
        draft = self._draft
        # Stored in any case, since that restores a zip which the run names and has lost.
        source = uploads.store(draft.runs.path, name, content) if uploads.is_zip(name) else None
        draft.catch_up()
        own = [Path(each) for each in draft.sources() if is_upload(each)]
        if source in own or uploads.is_among(own, name, content):
            draft.notify(Change.PHOTOS)
            return False
        if source:
            _choose_run(draft)
            if any(Path(each).name == source.name for each in draft.sources() if exists(each)):
                self.notes.append(
                    f"The run now has two zips called {source.name}. To leave one out, delete its line under Photos."
                )
        else:
            if draft.has_started or draft.album not in own:
                draft.album = None
            source = draft.album or uploads.new_album(draft.runs.path)
            if (kept_as := uploads.add_to_album(source, name, content)) != name:
                self.notes.append(f"{name} is kept as {kept_as}.")
            _choose_run(draft)
            draft.album = source
        self._outdated += _add_source(draft, source)
        return True

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.refusals.append(str(error))


def add_folder(draft: Draft, location: Path) -> None:
    if str(location) not in draft.sources():
        _choose_run(draft)
        outdated = _add_source(draft, location)
        arrived = {each.content_digest: each.name for each in draft.examples()} if draft.early_captions else {}
        notes = _settle(draft, {}, arrived, outdated)
        draft.notice = " ".join([draft.notice, *notes]).strip()
    draft.notify(Change.PHOTOS)


def add_to_previous(draft: Draft) -> None:
    """Gives the photos that made this run, as the preview has them, to the run before it."""
    draft.catch_up()
    if not draft.previous or draft.run:
        raise Error("This run has changed since, so upload the photos again in the other run.")
    (previous, edits), new, sources = draft.previous, draft.folder, draft.sources()
    config = draft.config_for_photos()
    rows, dropped = captions.run_captions(config), drops.read_drops(config)
    draft.begin_action()
    draft.load(previous)
    try:
        draft.edit(edits)
        _add_to_lists(draft, {key: row for key, row in rows.items() if not row.get("only_if_missing")}, dropped)
        _leave_out(draft, [each for source in sources for each in _add_source(draft, Path(source))])
        draft.save()
        if not draft.failure:
            runs.forget(new, with_lists=True)
    finally:
        draft.notify(Change.OPENED)


def _choose_run(draft: Draft) -> None:
    """For new photos. Those for a started run are more often a new subject than more of the old one."""
    draft.catch_up()
    if draft.is_the_demo:
        draft.move_to(draft.free_folder())
    elif draft.has_started:
        old, edits, config = draft.folder, draft.edits, draft.config_for_photos()
        # If some of the photos are the same, so are their captions and drops.
        rows = {
            key: row if captions.is_typed(row) else row | {"only_if_missing": True}
            for key, row in captions.run_captions(config).items()
            if row["sha256"] and (captions.is_typed(row) or row.get("uploaded"))
        }
        dropped = drops.read_drops(config)
        left_out = {*OF_ONE_RUN, *_OF_SOURCES, *(_OF_SUBJECT - edits.keys())}
        draft.create(draft.free_folder(), {name: item for name, item in draft.settings.items() if name not in left_out})
        _add_to_lists(draft, rows, {digest: [] for digest, kept in dropped.items() if not kept})
        runs.forget(old)
        draft.previous = old, edits
        draft.notice = (
            f"{old.name} has already trained, so it stays as it was trained, and these photos start a new run, "
            f"{draft.name}, with the settings shown. Check its Run name and Trigger prompt."
        )
        draft.notify(Change.OPENED)


def _add_to_lists(draft: Draft, rows: dict[str, dict[str, Any]], dropped: drops.Drops) -> None:
    config = draft.config_for_photos()
    if rows:
        captions.write_rows(draft.folder, (captions.run_captions(config) | rows).values())
    if dropped:
        drops.write_drops(draft.folder, drops.read_drops(config, draft.examples()) | dropped)


def _add_source(draft: Draft, source: Path) -> list[str]:
    """It takes the place of folders that are not there, such as a pasted config's. Returns those that it outdates."""
    outdated = []
    if str(source) not in draft.sources():
        changes, places = with_source(draft.settings, source, missing := draft.missing_sources(), draft.runs.path)
        draft.edit(changes)
        # After a folder has been found by its name, more may come. Otherwise these photos stand for them all.
        if any(PureWindowsPath(old).name != Path(new).name for old, new in places.items()):
            outdated = missing
        if places:
            draft.notice = f"These photos take the place of {some_of(places)}, which this machine does not have."
    draft.save()
    draft.notify(Change.PHOTOS)
    return outdated


def _settle(draft: Draft, texts: dict[str, str], arrived: dict[str, str], outdated: list[str]) -> list[str]:
    """Once all photos are there, gives them their captions. Returns a note for whatever is not used."""
    draft.catch_up()
    if draft.is_the_demo:
        draft.move_to(draft.free_folder())
    notes = _leave_out(draft, outdated) if arrived or not texts else []
    config, early, draft.early_captions = draft.config_for_photos(), draft.early_captions, None
    if early and draft.previous and early.run == draft.previous[0] and names_any(early.texts, arrived.values()):
        _take_back(early)
        texts = early.texts | texts
        notes.append(f"The captions that came just before go to these photos, and {early.run.name} has its own back.")
    elif draft.has_started and texts:
        if not early or early.run != draft.folder:
            early = EarlyCaptions(draft.folder, captions.run_captions(config), {})
        draft.early_captions = early._replace(texts=early.texts | texts)
        draft.notice = f"These captions go to {draft.name}. If they are for new photos, upload those next."
    if texts or has_waiting_captions(config):
        notes += keep_uploaded(config, texts, draft.examples(), arrived)
    draft.save()
    draft.notify(Change.PHOTOS)
    return notes


def _leave_out(draft: Draft, outdated: list[str]) -> list[str]:
    """Those of the outdated sources that nothing has replaced, and then class folders that are not here."""
    if gone := [each for each in draft.missing_sources() if each in outdated]:
        draft.edit(without_sources(draft.settings, gone))
    if not (draft.has_started or draft.missing_sources()):
        changes, class_folders = without_missing_classes(draft.settings)
        draft.edit(changes)
        gone += class_folders
    return [f"The folder {each} is not here, and is left out with its settings." for each in gone]


def _take_back(early: EarlyCaptions) -> None:
    """Captions that were typed since then stay."""
    now = captions.run_captions(Config(model=demo.NAME, data=demo.NAME, output=early.run))
    typed = {key: row for key, row in now.items() if captions.is_typed(row)}
    captions.write_rows(early.run, (early.rows_before | typed).values())
