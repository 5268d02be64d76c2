"""The script that the GitHub workflow runs, against a bare repository."""

import json

import nbformat
import pytest

from tests.support.kernels import NAMES, PROJECT, GitHub, git, private_repository, read


@pytest.fixture
def github(tmp_path):
    return GitHub(tmp_path)


def test_each_notebook_is_published_with_its_source_and_badges_and_nothing_else_changed(github):
    result = github.run_workflow(GITHUB_SERVER_URL="https://github.com", GITHUB_TOKEN="ghs_secret")
    assert not result.returncode, result.stderr
    for name in NAMES:
        notebook = nbformat.reads(github.published(f"{name}.ipynb"), 4)
        nbformat.validate(notebook)
        title, set_up = (cell for cell in notebook.cells if cell.id in ("title", "set-up"))
        badges, title.source = title.source.split("\n\n", 1)
        path = f"someone/fork/blob/published/{name}.ipynb"
        assert f"(https://colab.research.google.com/github/{path})" in badges
        assert f"(https://kaggle.com/kernels/welcome?src=https://github.com/{path})" in badges
        assert badges in github.published("README.md")
        stamp = f'SOURCE = "git+https://github.com/someone/fork@{github.commit}"'
        assert stamp in set_up.source
        set_up.source = set_up.source.replace(stamp, 'SOURCE = ""')
        assert notebook == read(name)
    files = git(github.remote, "ls-tree", "--name-only", "published").split()
    assert set(files) == {"README.md", *(file.name for file in PROJECT.glob("notebooks/*.ipynb"))}
    assert "ghs_secret" not in result.stdout + result.stderr + git(github.remote, "log", "--patch", "published")


def test_publishing_again_adds_a_commit_only_if_there_is_a_new_one(github):
    first = github.commit
    assert not github.run_workflow().returncode
    assert not github.run_workflow().returncode
    github.push()
    assert not github.run_workflow().returncode
    assert git(github.remote, "rev-list", "--count", "published") == "2"
    assert github.commit in github.published("review.ipynb")
    assert first in git(github.remote, "show", "published~:review.ipynb")
    assert git(github.remote, "rev-parse", "main") == github.commit


@pytest.mark.slow
def test_a_mistake_publishes_nothing_and_shows_no_token(github):
    def refused(**changes):
        result = github.run_workflow(**changes)
        assert result.returncode and not git(github.remote, "branch", "--list", "published")
        assert "ghs_secret" not in result.stdout + result.stderr and "Traceback" not in result.stderr
        return result.stderr

    assert "GITHUB_REPOSITORY must be set" in refused(GITHUB_REPOSITORY="")
    assert "no user name or token" in refused(GITHUB_SERVER_URL="https://me:ghs_secret@example.invalid")
    assert "owner/name" in refused(GITHUB_REPOSITORY="fork")
    assert "full hash" in refused(GITHUB_SHA="main")
    assert "git show failed" in refused(GITHUB_SHA="0" * 40)
    with private_repository() as url:
        assert "git ls-remote failed" in refused(origin=url, GIT_TERMINAL_PROMPT="0", no_proxy="127.0.0.1")

    file = github.checkout / "notebooks/review.ipynb"
    file.write_text(file.read_text().replace(json.dumps('SOURCE = ""')[1:-1], "SOURCE = 'mine'"))
    github.push()
    assert "review.ipynb must have" in refused()
