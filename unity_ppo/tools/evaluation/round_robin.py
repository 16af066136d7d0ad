"""Plays every pair of participants against each other, with one launch of the environment."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from unity_ppo.collectors.local import LocalCollector
from unity_ppo.console import ConsoleReporter, ProgressRow
from unity_ppo.errors import InputError, UnityPpoError
from unity_ppo.processes import StopCondition
from unity_ppo.text import format_columns
from unity_ppo.tools.evaluation.evaluator import CountedEpisode, EvaluatedModel, Evaluator
from unity_ppo.tools.evaluation.participants import Participant
from unity_ppo.tools.evaluation.ratings import PairScore, Ratings, fit_ratings
from unity_ppo.tools.evaluation.results import (
    compute_wilson_interval,
    count_outcomes,
    format_conditions,
    identifies_winners,
)

logger = logging.getLogger(__name__)
_NO_WINNER_TEXT = "The sign of the final reward identifies no winner"


def validate_participants(participants: Sequence[Participant]) -> None:
    """Raise InputError unless `participants` are two or more that can replace each other."""
    first, *others = participants
    if not others:
        hint = "Name several, or a run that retains several steps."
        raise InputError(f"A round robin requires two models, but got only {first.name}. {hint}")
    for other in others:
        first_specs, specs = (
            "; ".join(sorted(str(model.policy.file.spec) for model in participant.models))
            for participant in (first, other)
        )
        if specs != first_specs:
            message = f"{first.name} has {first_specs}, but {other.name} has {specs}."
            raise InputError(f"A round robin requires models of the same behaviors. {message}")


class RoundRobin:
    """Plays `episode_count` matches for each pair, and swaps the teams after half of them."""

    def __init__(
        self, participants: Sequence[Participant], episode_count: int, deterministic: bool
    ) -> None:
        self.participants, self.scores = participants, list[PairScore]()
        self.behavior_names: dict[EvaluatedModel, str] = {}
        """The behavior that each model controlled."""
        self._episode_count, self._deterministic = episode_count, deterministic
        count = len(participants)
        # Neighbors play first, so that the pairs of an interrupted round robin are connected.
        self._pairs = [
            (index, index + offset) for offset in range(1, count) for index in range(count - offset)
        ]
        self._has_winners = False
        self._evaluator: Evaluator | None = None

    @property
    def is_complete(self) -> bool:
        return len(self.scores) == len(self._pairs)

    def play_pairs(
        self, collector: LocalCollector, stop: StopCondition, console: ConsoleReporter
    ) -> None:
        """Add each pair's result to `scores`, until `stop` is met or the environment fails."""
        try:
            for pair in self._pairs:
                if not (episodes := self._play_pair(pair, collector, stop, console)):
                    break
                self._record_score(pair, *episodes)
        except UnityPpoError as error:
            if not self.scores:
                raise
            logger.warning("%s", error)
        if self.scores and not self._has_winners:
            raise InputError(f"{_NO_WINNER_TEXT}. Compare the returns with --separately instead.")

    def compute_ratings(self) -> Ratings | None:
        """Return the ratings of the participants that have played, or None if none has."""
        if not self.scores:
            return None
        return fit_ratings(self.scores, 1 + max(pair.second for pair in self.scores))

    def summarize_results(self, ratings: Ratings | None) -> dict[str, Any]:
        """Return the report's `ratings`, in the order of `participants`, and its `pairs`."""
        rows = []
        for index, participant in enumerate(self.participants):
            if ratings and index < len(ratings.values):
                paths = {self._get_behavior(model): str(model.path) for model in participant.models}
                rating = ratings.estimate_rating(index).to_dict()
                rows.append({"participant": participant.name, "models": paths, "rating": rating})
        pairs = [
            {"first": first, "second": second, "matches": match_count, "score": score}
            | {"interval": compute_wilson_interval(score, match_count)}
            for first, second, score, match_count in self.scores
        ]
        return {"ratings": rows, "pairs": pairs}

    def _get_behavior(self, model: EvaluatedModel) -> str:
        return self.behavior_names.get(model, model.behavior)

    def _play_pair(
        self,
        pair: tuple[int, int],
        collector: LocalCollector,
        stop: StopCondition,
        console: ConsoleReporter,
    ) -> list[list[CountedEpisode]] | None:
        """Return the episodes of both participants of `pair`, or None if `stop` is met first."""
        sides = [self.participants[index].models for index in pair]
        episodes: list[list[CountedEpisode]] = [[], []]
        swapped_count = self._episode_count // 2
        passes = (sides, self._episode_count - swapped_count), (sides[::-1], swapped_count)
        for ordered_sides, episode_count in passes[: 1 + bool(swapped_count)]:
            evaluator = Evaluator(collector, ordered_sides, episode_count, self._deterministic)
            if self._evaluator:
                evaluator.inherit_state(self._evaluator)
                collector.reset()
            self._evaluator = evaluator
            if not evaluator.run_episodes(collector, stop, console, self._iter_progress_rows):
                return None
            for (behavior, model), counter in evaluator.counters.items():
                self.behavior_names[model] = behavior
                episodes[model in sides[1]] += counter.episodes
        return episodes

    def _record_score(self, pair: tuple[int, int], *episode_lists: list[CountedEpisode]) -> None:
        outcomes, other_outcomes = map(count_outcomes, episode_lists)
        if not (outcomes and other_outcomes):
            names = " against ".join(self.participants[index].name for index in pair)
            raise UnityPpoError(f"No match of {names} ended for a whole group. Raise --episodes.")
        self._has_winners |= identifies_winners(outcomes, other_outcomes)
        if not (self._has_winners or self.scores):
            logger.warning("%s in the first pair's matches.", _NO_WINNER_TEXT)
        # The mean of both sides' results counts a match as a draw if both final rewards agree.
        score = (outcomes["score"] + 1 - other_outcomes["score"]) / 2
        match_count = min(
            side["won"] + side["drawn"] + side["lost"] for side in (outcomes, other_outcomes)
        )
        self.scores.append(PairScore(*pair, score, match_count))

    def _iter_progress_rows(self) -> Iterator[ProgressRow]:
        completed_count, total_count = len(self.scores), len(self._pairs)
        status = f"{completed_count} of {total_count} pairs"
        yield ProgressRow("Round robin", completed_count, total_count, status)


def format_round_robin(report: dict[str, Any]) -> str:
    """Format the ratings, strongest first, with each pair's score and the exported levels."""
    if not (ratings := report["ratings"]):
        return "No pair has completed its matches."
    scores = {(pair["first"], pair["second"]): pair["score"] for pair in report["pairs"]}
    scores |= {(second, first): 1 - score for (first, second), score in scores.items()}
    order = sorted(range(len(ratings)), key=lambda index: -ratings[index]["rating"]["mean"])
    rows = [["Rank", "Model", "Rating (95% CI)", *map(str, range(1, len(order) + 1))]]
    for rank, index in enumerate(order, 1):
        row_scores = (scores.get((index, other_index)) for other_index in order)
        cells = ("-" if score is None else f"{100 * score:.0f}" for score in row_scores)
        name, rating = ratings[index]["participant"], _format_rating(ratings[index]["rating"])
        rows.append([str(rank), name, rating, *cells])
    notes = "A numbered column has the score against that rank, in percent. The mean rating is 0."
    lines = [format_columns(rows), "", notes, format_conditions(report)]
    if levels := report.get("levels"):
        rows = [["Level", "Model", "Above the previous level (95% CI)", "Exported to"]]
        for level in levels:
            difference = _format_rating(level["difference"]) if level["difference"] else "-"
            paths = ", ".join(level["paths"].values())
            rows.append([level["name"], level["participant"], difference, paths])
        lines += ["", format_columns(rows)]
    return "\n".join(lines)


def _format_rating(estimate: dict[str, Any]) -> str:
    mean, low, high = (round(value) for value in (estimate["mean"], *estimate["interval"]))
    return f"{mean} ({low} to {high})"
