"""Holding a run to the Hub commits that it started on, since a branch such as `main` can move between two runtimes."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from huggingface_hub.errors import RevisionNotFoundError

from nbkit.config import Config
from nbkit.errors import Error
from nbkit.events import say, warning
from nbkit.storage.checkpoints import Details, first_header
from nbkit.storage.run import Run

# A commit's hash, by "owner/name@revision" or "datasets/owner/name@revision". Links have theirs here too.
Commits = dict[str, str]

_pins: ContextVar[Commits] = ContextVar("pins")


@contextmanager
def pinned(commits: Commits) -> Iterator[None]:
    """A repository that is opened in this block is opened at its commit in `commits`, or else added to them."""
    token = _pins.set(commits)
    try:
        yield
    finally:
        _pins.reset(token)


def pins_of(config: Config) -> Commits:
    """Those in force, or else those of the run's newest checkpoint, which has inherited them from all before it."""
    if (commits := _pins.get(None)) is not None:
        return commits
    return dict(started.commits) if (started := started_details(config)) else {}


def started_details(config: Config) -> Details | None:
    """Those of the run's newest checkpoint, from its header alone."""
    # `find_start` reports a run that cannot be read, and `check_changes` a model whose pin was missed.
    with suppress(Error, OSError, TypeError, ValueError):
        if newest := first_header(_files_of(config)):
            return newest[1]
    return None


def in_force() -> Commits:
    """What is added to them is pinned, even after the block has ended."""
    return _pins.get({})


def pin_of(repo: str, revision: str | None) -> str | None:
    commit = _pins.get({}).get(_key(repo, revision))
    # It becomes part of a URL and of a path, and a run folder may come from anyone.
    return commit if isinstance(commit, str) and re.fullmatch(r"[0-9a-f]{40}", commit) else None


def resolve(repo: str, revision: str | None, commit_of: Callable[[str], str]) -> str:
    """The commit to use. `commit_of` asks the Hub for a revision's."""
    if pin := pin_of(repo, revision):
        with suppress(RevisionNotFoundError):
            return commit_of(pin)
    commit = _pins.get({})[_key(repo, revision)] = commit_of(revision or "main")
    if pin:
        say(warning(f"{repo} no longer has the commit {pin[:7]} that this run started on. It is now at {commit[:7]}."))
    return commit


def _key(repo: str, revision: str | None) -> str:
    return f"{repo.lower()}@{revision or 'main'}"


def _files_of(config: Config) -> Iterator[Path]:
    """The run's own checkpoints and snapshots, and then those of the run that it branches from."""
    for place in filter(None, (config.output, config.branch_from)):
        if (run := Run(place)).writer.is_responsive():
            if run.path.is_file():
                yield run.path
            yield from (path for _, path in run.checkpoints.files())
            yield from run.checkpoints.renamed_files()
            yield from (path for _, _, path in sorted(run.checkpoints.snapshots(), reverse=True))
