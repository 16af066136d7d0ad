"""Evaluation statistics with 95% confidence intervals, as a JSON report and as text."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

from unity_ppo.text import format_columns
from unity_ppo.tools.evaluation.evaluator import CountedEpisode, EpisodeCounter, EvaluatedModel

_UPPER_QUANTILE = 0.975
_SIDE_NAMES = ("first", "against")
_NOT_SIGNIFICANT_TEXT = "The difference is not statistically significant."


def import_t_quantile() -> Callable[[float, float], float]:
    """Return Student's t quantile function. SciPy takes a third of `eval`'s import time."""
    from scipy.special import stdtrit

    return stdtrit


class MeanEstimate(NamedTuple):
    """A sample mean. `standard_error` is None if there is only one independent sample."""

    mean: float
    standard_error: float | None
    degrees_of_freedom: float

    @classmethod
    def from_samples(cls, samples: Iterable[tuple[Hashable, float]]) -> "MeanEstimate":
        """Estimate from (key, value) pairs. Values with the same key form one cluster."""
        pairs, residuals = list(samples), defaultdict[Hashable, float](float)
        mean = fmean(value for _, value in pairs)
        for key, value in pairs:
            residuals[key] += value - mean
        if (key_count := len(residuals)) < 2:
            return cls(mean, None, 0)
        sum_of_squares = key_count / (key_count - 1) * sum(value**2 for value in residuals.values())
        return cls(mean, math.sqrt(sum_of_squares) / len(pairs), key_count - 1)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% Student's t confidence interval."""
        if self.standard_error is None:
            return None
        quantile = import_t_quantile()(self.degrees_of_freedom, _UPPER_QUANTILE)
        margin = float(quantile) * self.standard_error
        return self.mean - margin, self.mean + margin

    def subtract_estimate(self, other: "MeanEstimate") -> "MeanEstimate":
        """Return the difference from `other`, with Welch's degrees of freedom."""
        mean, error, other_error = self.mean - other.mean, self.standard_error, other.standard_error
        if error is None or other_error is None:
            return MeanEstimate(mean, None, 0)
        total_error = math.hypot(error, other_error)
        divisor = error**4 / self.degrees_of_freedom + other_error**4 / other.degrees_of_freedom
        return MeanEstimate(mean, total_error, total_error**4 / divisor if divisor else 1)

    def to_dict(self) -> dict[str, Any]:
        """Return the mean and its confidence interval, for the JSON report."""
        return {"mean": self.mean, "interval": self.interval}


class ResultKey(NamedTuple):
    """Identifies one result row. `time_scale` is None for Gymnasium."""

    behavior: str
    model: EvaluatedModel
    time_scale: float | None


CounterMap = Mapping[ResultKey, list[EpisodeCounter]]


def compute_wilson_interval(fraction: float, sample_count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval, which remains valid when `fraction` is 0 or 1."""
    weight = NormalDist().inv_cdf(_UPPER_QUANTILE) ** 2 / sample_count
    center = (fraction + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * fraction * (1 - fraction) + weight**2 / 4) / (1 + weight)
    return max(0, center - margin), min(1, center + margin)


def summarize_results(counters: CounterMap, opponents: Sequence[EvaluatedModel]) -> dict[str, Any]:
    """Return the report's `results`, `change_at_time_scale_1` and `match` entries."""
    results, estimates = [], defaultdict(list)
    episodes_by_side: dict[str, list[CountedEpisode]] = {side: [] for side in _SIDE_NAMES}
    for (behavior, model, time_scale), pass_counters in counters.items():
        if episodes := _list_episodes(pass_counters):
            side = _SIDE_NAMES[model in opponents]
            discarded_count = sum(counter.discarded_count for counter in pass_counters)
            key_fields = {"behavior": behavior, "model": str(model.path), "time_scale": time_scale}
            count_fields = {"episodes": len(episodes), "cut_short": discarded_count}
            match_fields = {"side": side, "games": count_outcomes(episodes)} if opponents else {}
            results.append(key_fields | count_fields | _compute_metrics(episodes) | match_fields)
            estimates[behavior, model].append(_estimate_total_return(episodes))
            episodes_by_side[side] += episodes
    changes = [
        {"behavior": name, "model": str(model.path)} | pair[1].subtract_estimate(pair[0]).to_dict()
        for (name, model), pair in estimates.items()
        if len(pair) == 2
    ]
    outcomes, opponent_outcomes = map(count_outcomes, episodes_by_side.values())
    match = None
    if outcomes and opponent_outcomes:
        match = outcomes | {"has_winners": identifies_winners(outcomes, opponent_outcomes)}
    return {"results": results, "change_at_time_scale_1": changes, "match": match}


def summarize_comparison(
    participants: Sequence[tuple[str, CounterMap]], opponents: Sequence[EvaluatedModel]
) -> dict[str, Any]:
    """Return the entries of `summarize_results` for several named `participants`.

    Each result has the `difference` from the first participant. `opponents` have no results.
    """
    results, changes = [], []
    baselines: dict[tuple[str, float | None], MeanEstimate] = {}
    for name, counters in participants:
        report = summarize_results(counters, opponents)
        changes += report["change_at_time_scale_1"]
        has_winners = report["match"] and report["match"]["has_winners"]
        keys = (key for key in counters if _list_episodes(counters[key]))
        for key, result in zip(keys, report["results"], strict=True):
            if result.pop("side", None) == _SIDE_NAMES[1]:
                continue
            estimate = _estimate_total_return(_list_episodes(counters[key]))
            baseline = baselines.setdefault((key.behavior, key.time_scale), estimate)
            is_baseline = baseline is estimate
            difference = None if is_baseline else estimate.subtract_estimate(baseline).to_dict()
            result |= {"games": None} if opponents and not has_winners else {}
            results.append({"participant": name, **result, "difference": difference})
    return {"results": results, "change_at_time_scale_1": changes, "match": None}


def identifies_winners(outcomes: dict[str, Any], other_outcomes: dict[str, Any]) -> bool:
    """Return whether two sides' scores sum to 1, as they do if each win is the other's loss."""
    low, high = map(sum, zip(outcomes["interval"], other_outcomes["interval"], strict=True))
    return low <= 1 <= high


def _list_episodes(counters: list[EpisodeCounter]) -> list[CountedEpisode]:
    return [episode for counter in counters for episode in counter.episodes]


def _estimate_total_return(episodes: list[CountedEpisode]) -> MeanEstimate:
    returns = ((key, episode.reward + episode.group_reward) for key, episode in episodes)
    return MeanEstimate.from_samples(returns)


def _compute_metrics(episodes: list[CountedEpisode]) -> dict[str, Any]:
    returns = [episode.reward for _, episode in episodes]
    estimate = MeanEstimate.from_samples((key, episode.reward) for key, episode in episodes)
    full_episodes = ((key, episode) for key, episode in episodes if not episode.ended_before_group)
    samples = [(key, episode.group_reward) for key, episode in full_episodes]
    has_group_return = any(group_return for _, group_return in samples)
    return {
        "return": estimate.to_dict() | {"lowest": min(returns), "highest": max(returns)},
        "group_return": MeanEstimate.from_samples(samples).to_dict() if has_group_return else None,
        "mean_decisions": fmean(episode.decision_count for _, episode in episodes),
        "returns": returns,
    }


def count_outcomes(episodes: list[CountedEpisode]) -> dict[str, Any] | None:
    """Classify matches by the sign of the final reward, as for ELO. A truncation is a draw."""
    final_rewards: dict[Any, float] = defaultdict(float)
    for key, episode in episodes:
        if not episode.ended_before_group:
            final_rewards[key] += episode.final_reward or 0
    if not (match_count := len(final_rewards)):
        return None
    win_count = sum(reward > 0 for reward in final_rewards.values())
    loss_count = sum(reward < 0 for reward in final_rewards.values())
    score = (match_count + win_count - loss_count) / 2 / match_count
    outcomes = {"won": win_count, "drawn": match_count - win_count - loss_count, "lost": loss_count}
    return outcomes | {"score": score, "interval": compute_wilson_interval(score, match_count)}


def format_report(report: dict[str, Any]) -> str:
    """Format the JSON `report` as a table followed by notes."""
    has_winners = bool(report["match"] and report["match"]["has_winners"])
    rows = [dict(_format_cells(result, has_winners)) for result in report["results"]]
    if len({row.get("Time scale") for row in rows}) == 1:
        rows = [{key: cell for key, cell in row.items() if key != "Time scale"} for row in rows]
    header = list(dict.fromkeys(key for row in rows for key in row))
    table = format_columns([header, *([row.get(key, "") for key in header] for row in rows)])
    return "\n".join([table, "", *_format_notes(report)] if rows else ["No episode has ended."])


def _format_cells(result: dict[str, Any], has_winners: bool) -> Iterator[tuple[str, str]]:
    returns = result["return"]
    if "side" in result:
        yield "Side", result["side"]
    yield "Behavior", result["behavior"]
    yield "Model", result.get("participant", result["model"])
    if result["time_scale"] is not None:
        yield "Time scale", f"{result['time_scale']:g}"
    yield "Episodes", str(result["episodes"])
    yield "Mean return (95% CI)", _format_estimate(returns)
    yield "Range", " to ".join(_format_numbers(returns["lowest"], returns["highest"]))
    yield "Decisions", f"{result['mean_decisions']:,.0f}"
    if result["group_return"]:
        yield "Group return (95% CI)", _format_estimate(result["group_return"])
    is_comparison, outcomes = "participant" in result, result.get("games")
    if is_comparison:
        difference = result["difference"]
        yield "Difference (95% CI)", _format_estimate(difference) if difference else "-"
    if outcomes and (has_winners or is_comparison):
        yield "Won-drawn-lost", f"{outcomes['won']}-{outcomes['drawn']}-{outcomes['lost']}"
    if outcomes and is_comparison:
        yield "Score (95% CI)", _format_score(outcomes)


def format_conditions(report: dict[str, Any]) -> str:
    """Return a sentence with the action mode and the seed of `report`."""
    action_mode = "Deterministic" if report["deterministic"] else "Sampled"
    return f"{action_mode} actions, seed {report['seed']}."


def _format_notes(report: dict[str, Any]) -> Iterator[str]:
    yield format_conditions(report)
    if any("participant" in result for result in report["results"]):
        yield "The difference is in individual plus group return, relative to the first model."
    if discarded_count := sum(result["cut_short"] for result in report["results"]):
        yield f"Discarded episodes: {discarded_count}, due to a crash, Stop or a change of sides."
    if (match := report["match"]) and match["has_winners"]:
        low, high = match["interval"]
        comparison = f"That side is significantly {'better' if low > 0.5 else 'worse'}."
        conclusion = _NOT_SIGNIFICANT_TEXT if low <= 0.5 <= high else comparison
        yield f"The first side scores {_format_score(match)}. {conclusion}"
    elif match:
        yield "The sign of the final reward identifies no winner. Compare the returns instead."
    for change in report["change_at_time_scale_1"]:
        low, high = change["interval"] or (0, 0)
        hint = "Move frame-dependent logic from Update to FixedUpdate, or decrease --time-scale."
        label, difference = f"{change['behavior']} ({change['model']})", _format_estimate(change)
        conclusion = _NOT_SIGNIFICANT_TEXT if low <= 0 <= high else hint
        yield f"{label}: at time scale 1, the return changes by {difference}. {conclusion}"


def _format_score(outcomes: dict[str, Any]) -> str:
    low, high = outcomes["interval"]
    return f"{outcomes['score']:.0%} ({low:.0%} to {high:.0%})"


def _format_estimate(estimate: dict[str, Any]) -> str:
    mean, *bounds = _format_numbers(estimate["mean"], *(estimate["interval"] or ()))
    return f"{mean} ({' to '.join(bounds)})" if bounds else mean


def _format_numbers(*values: float) -> list[str]:
    """Format `values` with equal precision: four significant digits for the largest magnitude."""
    max_magnitude = max(map(abs, values)) or 1
    decimal_count = min(max(0, 3 - math.floor(math.log10(max_magnitude))), 8)
    return [f"{round(value, decimal_count) + 0:,.{decimal_count}f}" for value in values]
