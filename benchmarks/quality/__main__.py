"""Judge recipes on the laboratory's models, and print each target beside its result.

compare     nbkit's defaults, its plain recipe and the peers', on the untuned subjects
variations  each change to the plain recipe alone, on the tuning subjects
rates       each recipe at half and twice its learning rate, on the tuning subjects
suggestion  the suggested step against the judge's best, in runs of the usual length and of three times that
slider      whether a circle's size moves steadily with strength, and little else does
demo        the demo model on a robot, with its defaults and without output preservation
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

from benchmarks.quality import slider
from benchmarks.quality.recipes import PEERS, RATES, Settings, recipe, variations
from benchmarks.quality.tasks import TASKS, Scores
from benchmarks.quality.trials import Outcome, Trial, run_all
from nbkit import demo
from nbkit.config.toml import parse_toml

TARGETS = {"subject": 90, "obeys": 80, "unchanged": 95}
NEAR_THE_BEST, SHARE_NEAR_THE_BEST = 5, 0.9


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.seeds = arguments, range(arguments.seeds)
        self._changes: Settings = parse_toml("\n".join(arguments.set), "--set")

    def trials(self, name: str, subjects: str, tasks: Sequence[str] = (*TASKS,)) -> Iterator[Trial]:
        subjects = self.arguments.subjects or subjects
        for model, task, seed in product(self.arguments.models, self.arguments.tasks or tasks, self.seeds):
            settings = recipe(name, model, TASKS[task](subjects, seed)) | (self._changes if name == "nbkit" else {})
            yield Trial(name, model, task, subjects, seed, settings, takes_suggestion=name == "nbkit")

    def run(self, trials: Iterable[Trial]) -> list[Outcome]:
        return run_all(list(trials), self.arguments.output, self.arguments.processes)

    def compare(self) -> None:
        outcomes = self.run(trial for name in self.arguments.recipes for trial in self.trials(name, "untuned"))
        print_table(outcomes, lambda trial: f"{trial.model}, {trial.label}")
        of_nbkit = [each for each in outcomes if each.trial.label == "nbkit"]
        print_table(of_nbkit, lambda trial: f"{trial.model}, {trial.task}")
        at_the_end = [replace(each, scores=each.by_step[max(each.by_step)]) for each in of_nbkit]
        print_table(at_the_end, lambda trial: f"{trial.model}, at its last step")
        for model in self.arguments.models if "nbkit" in self.arguments.recipes else ():
            own = grouped([each for each in outcomes if each.trial.model == model], lambda trial: trial.label)
            print_targets(model, own["nbkit"])
            for peer in filter(own.__contains__, PEERS):
                lead = fmean(each.scores.mean for each in own["nbkit"]) - fmean(each.scores.mean for each in own[peer])
                print_target(f"{model}: ahead of {peer}", f"by {lead:.1f}", lead > 0)

    def variations(self) -> None:
        """A variation shares its subject and noise with the plain run, so the differences are paired."""
        plain = list(self.trials("plain", "tuning", ("five", "twenty")))
        changed = (
            each.with_changes(settings, label=label)
            for each in plain
            for label, settings in variations(each.settings, each.model).items()
        )
        together = self.trials("nbkit", "tuning", ("five", "twenty"))
        groups = grouped(self.run([*changed, *together]), lambda trial: trial.label)
        columns = [*dict.fromkeys((each.model, each.task) for each in plain)]
        print("| Change in the mean |", " | ".join(", ".join(column) for column in columns), "|")
        for label, group in groups.items():
            gains = defaultdict(list)
            for after, before in zip(group, groups["none"], strict=True):
                gains[after.trial.model, after.trial.task].append(
                    after.scores.mean - before.scores.mean * (label != "none")
                )
            print(f"| {label} |", " | ".join(with_spread(gains[column]) for column in columns), "|")

    def rates(self) -> None:
        """Each task takes one of the seeds."""
        trials = (trial for name in self.arguments.recipes for trial in self.trials(name, "tuning"))
        chosen = (each for each in trials if each.seed == [*TASKS].index(each.task) % len(self.seeds))
        changed = (
            each.with_changes({"learning_rate": each.settings["learning_rate"] * factor})
            for each in chosen
            for factor in (0.5, 1, 2)
        )
        print_table(
            self.run(changed), lambda trial: f"{trial.model}, {trial.label}, {trial.settings['learning_rate']:g}"
        )

    def suggestion(self) -> None:
        outcomes = self.run(
            each.with_changes({"steps": length * each.settings["steps"]})
            for each in self.trials("nbkit", "untuned")
            for length in (1, 3)
        )
        for what, score in (
            ("last", lambda outcome: outcome.by_step[max(outcome.by_step)]),
            ("suggested", lambda outcome: outcome.scores),
        ):
            behind = [max(each.mean for each in one.by_step.values()) - score(one).mean for one in outcomes]
            near = [points <= NEAR_THE_BEST for points in behind]
            result = f"{sum(near)} of {len(near)} runs, and {sum(near[1::2])} of the long half"
            result += f"; {fmean(behind):.1f} points behind on average"
            target = f"The {what} step is within {NEAR_THE_BEST} points of the best in 9 runs of 10"
            print_target(target, result, fmean(near) >= SHARE_NEAR_THE_BEST)

    def slider(self) -> None:
        for model in self.arguments.models:
            sweeps = [slider.sweep(model, seed, self.arguments.output, self._changes) for seed in self.seeds]
            areas = [fmean(each) for each in zip(*(sweep.areas for sweep in sweeps), strict=True)]
            print(f"{model}: the circle covers", ", ".join(f"{area:.1f}" for area in areas), "cells from -1 to 1.")
            for target, shares in (("grows at each strength", "steady"), ("keeps all else", "same")):
                percents = [100 * getattr(sweep, shares) for sweep in sweeps]
                print_target(f"{model}: {target} in 90% of rows", with_spread(percents), fmean(percents) >= 90)

    def demo(self) -> None:
        subjects = self.arguments.subjects or "untuned"
        recipes = {"nbkit": self._changes, "plain": self._changes | {"preservation": 0}}
        outcomes = self.run(
            Trial(name, demo.NAME, "robot", subjects, seed, recipes[name], takes_suggestion=True)
            for name, seed in product(filter(recipes.__contains__, self.arguments.recipes), self.seeds)
        )
        print_table(outcomes, lambda trial: f"demo, {trial.label}")
        print_targets("demo", [each for each in outcomes if each.trial.label == "nbkit"])


def grouped(outcomes: Iterable[Outcome], key: Callable[[Trial], str]) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome.trial)].append(outcome)
    return groups


def with_spread(values: Sequence[float]) -> str:
    return f"{fmean(values):.0f} ± {stdev(values):.0f}" if len(values) > 1 else f"{values[0]:.0f}"


def print_table(outcomes: Sequence[Outcome], key: Callable[[Trial], str]) -> None:
    """The spread is the standard deviation over the seeds, each of which has its own subject."""
    names = (*Scores._fields, "mean")
    print(f"| {'':30} |", " | ".join(f"{name:9}" for name in names), "|")
    for title, group in sorted(grouped(outcomes, key).items()):
        seeds = grouped(group, lambda trial: str(trial.seed)).values()
        cells = (with_spread([fmean(getattr(each.scores, name) for each in seed) for seed in seeds]) for name in names)
        print(f"| {title:30} |", " | ".join(f"{cell:9}" for cell in cells), "|")
    print()


def print_targets(model: str, outcomes: Sequence[Outcome]) -> None:
    for name, target in TARGETS.items() if outcomes else ():
        result = fmean(getattr(each.scores, name) for each in outcomes)
        print_target(f"{model}: {name} {target}%", f"{result:.1f}%", result >= target)


def print_target(target: str, result: str, is_met: bool) -> None:
    print(f"{target}: {result} ({'met' if is_met else 'MISSED'})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    studies = ["compare", "variations", "rates", "suggestion", "slider", "demo"]
    parser.add_argument("study", nargs="?", choices=studies, default="compare")
    parser.add_argument("--recipes", nargs="+", choices=RATES, default=[*RATES])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="Changes nbkit's recipe, in TOML.")
    parser.add_argument("--models", nargs="+", choices=["unet", "flow"], default=["unet", "flow"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--subjects", choices=["tuning", "untuned"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    output = "For the sheets of pictures and the scores. Delete it when the code changes."
    parser.add_argument("--output", type=Path, default=Path("build/quality"), help=output)
    arguments = parser.parse_args()
    getattr(Study(arguments), arguments.study)()
    print(f"The sheets of pictures are in {arguments.output}.")


if __name__ == "__main__":
    main()
