"""What `headway advise` tells."""

from collections import Counter
from dataclasses import asdict
from math import inf

from headway.tools.advise.advise import Advice, Plan, Workload
from headway.tools.advise.costs import Cost, cost_of
from headway.tools.advise.search import Trial
from headway.tools.advise.targets import WITHIN
from headway.tools.outcomes import OK, grouped
from headway.tools.reports import charts
from headway.tools.reports.document import Chart, Report, Section
from headway.tools.tiers import tier_name
from headway.tools.words import counted, duration, figure, percent

SAME = 0.95  # of the cost: anything above this is no saving


def data(advice: Advice, price: float) -> dict[str, object]:
    plan, workloads = advice.plan, {}
    p95s = _p95s(plan, plan.best) if plan else {}
    for each in advice.workloads:
        verdict = each.verdict
        workloads[each.name] = {
            "verdict": verdict.name,
            "reasons": verdict.reasons,
            "needs": verdict.needs,
            **asdict(each.facts),
            "measures": each.measures,
        }
        if plan and each.name in plan.best.attainment:
            workloads[each.name] |= {
                "target_ms": plan.aims[each.name].target.ms,
                "target_was_eased": plan.aims[each.name].target.eased != "",
                "within_target": plan.best.attainment[each.name],
                "p95_ms": p95s[each.name],
            }
    setting = None
    if plan:
        ours, theirs = _costs(advice, plan, price)
        setting = {
            "workers": ours.workers,
            "prefill_workers": plan.best.choice.prefill,
            "meets_targets": ours.is_enough and _is_as_asked(advice, plan),
            "batching_helps": _helps(ours, theirs),
            "hourly_price": price,
            "cost": ours,
            "cost_without_batching": theirs,
            "config": plan.config,
            "other_levers": plan.levers,
        }
    findings = _findings(advice, price)
    return {"findings": findings, "workloads": workloads, "setting": setting, "notes": advice.notes}


def report(advice: Advice, price: float) -> Report:
    plan, requests = advice.plan, advice.trace.requests
    sections = [Section("Workloads", _measures(advice.workloads))]
    sections[0].charts = [charts.arrivals(requests), charts.lengths(requests)]
    for each in advice.workloads:
        points = [*each.verdict.reasons, *_still_gains(each, plan)]
        points += [f"Assumed: {assumption}" for assumption in each.facts.assumptions]
        sections.append(Section(each.name, points=points, badge=each.verdict.name))
    if plan:
        sections += [
            Section("The cheapest setting", _setting(plan), _windows(plan), code=plan.toml()),
            _cost_section(advice, plan, price),
            Section("Where something else would do more", points=plan.levers),
        ]
    sections.append(Section("Notes and assumptions", points=advice.notes))
    return Report(f"Batching advice for {advice.trace.name}", _findings(advice, price), sections)


def _findings(advice: Advice, price: float) -> list[str]:
    verdicts = Counter(each.verdict.name for each in advice.workloads)
    tally = ", ".join(f"{count} {name}" for name, count in verdicts.items())
    trace, workloads = advice.trace, counted(len(advice.workloads), "workload")
    size = f"{counted(len(trace.requests), 'request')} in {duration(1000 * trace.span_s)}"
    findings = [f"The trace has {size}, in {workloads}: {tally}."]
    left_out = {
        "too long for the model": advice.too_long,
        "of a kind that was not simulated": advice.unplaced,
    }
    findings += [
        f"{percent(count / len(trace.requests))} of its requests are {why}. They need another "
        "model, and are left out of the setting and its cost."
        for why, count in left_out.items()
        if count
    ]
    if not (plan := advice.plan):
        return [*findings, "So there is no setting to advise."]
    ours, theirs = _costs(advice, plan, price)
    eased = {name: aim.target.eased for name, aim in plan.aims.items() if aim.target.eased}
    findings += [f"This device is too slow for {name}: {why}." for name, why in eased.items()]
    targets = "those eased targets" if eased else "the targets"
    cost = f"{figure(ours.per_million_tokens)} per million tokens, at {price:g} a worker-hour"
    workers = counted(ours.workers, "worker")
    if not ours.is_enough:
        return [*findings, f"No setting that was tried meets {targets}; the last had {workers}."]
    findings.append(f"The cheapest setting that meets {targets} has {workers}: {cost}.")
    if prefill := plan.best.choice.prefill:
        findings.append(f"Of those, {prefill} only prefill, and send their pages to the others.")
    if not theirs.is_enough:
        findings.append("With no batching, no number of workers that was tried meets them.")
    elif _helps(ours, theirs):
        times = figure(theirs.per_million_tokens / ours.per_million_tokens)
        more = counted(theirs.workers, "worker")
        findings.append(f"With no batching or tiers it would take {more}, at {times}× the cost.")
    else:
        enough = counted(theirs.workers, "worker")
        findings.append(f"Batching would not lower the cost here: without it, {enough} would do.")
    return findings


def _is_as_asked(advice: Advice, plan: Plan) -> bool:
    is_whole = advice.too_long + advice.unplaced <= (1 - WITHIN) * len(advice.trace.requests)
    return is_whole and not any(aim.target.eased for aim in plan.aims.values())


def _costs(advice: Advice, plan: Plan, price: float) -> tuple[Cost, Cost]:
    span_s = advice.trace.span_s
    return cost_of(plan.best, span_s, price), cost_of(plan.unbatched, span_s, price)


def _helps(ours: Cost, theirs: Cost) -> bool:
    return ours.is_enough and (not theirs.is_enough or ours.workers < SAME * theirs.workers)


def _p95s(plan: Plan, trial: Trial) -> dict[str, float]:
    """Of what each workload's target is for, among the answered."""
    served = (each for each in trial.run.outcomes if each.status == OK)
    p95s = dict.fromkeys(plan.aims, inf)
    for name, own in grouped(served, lambda request: request.workload).items():
        p95s[name] = sorted(map(plan.aims[name].target.latency_ms, own))[int(WITHIN * len(own))]
    return p95s


def _still_gains(workload: Workload, plan: Plan | None) -> list[str]:
    if workload.verdict.name != "do-not-batch-by-default":
        return []
    if workload.facts.isolated:
        return [
            "It gets no window and shares no batch, but still has its turn by its own priority."
        ]
    gain = "It gets no window. Continuous batching still lets it join whatever runs, with no wait"
    if not plan or workload.name not in plan.best.attainment:
        return [f"{gain}."]
    ours, theirs = (_p95s(plan, t)[workload.name] for t in (plan.best, plan.unbatched_alike))
    against = f"against {duration(theirs)} when served one at a time on as many workers"
    return [f"{gain}: p95 {duration(ours)}, {against}." if ours < inf else f"{gain}."]


def _measures(workloads: list[Workload]) -> list[list[str]]:
    rows = [["Workload", "Requests", "A second", "Peak", "Burstiness", "Window", "Would fill"]]
    rows[0] += ["Tokens p50", "p99", "Padding", "In buckets", "Prefix reuse", "Budget", "Streams"]
    for workload in workloads:
        facts, each = workload.facts, workload.measures
        row = [workload.name, f"{each.requests:,}", figure(each.requests_per_second)]
        row += [f"{each.peak_to_mean:.1f}×", f"{each.burstiness:.1f}", duration(each.window_ms)]
        row += map(figure, (round(each.batch_fill, 1), each.length_p50, each.length_p99))
        row += [percent(each.padding), percent(each.padding_with_buckets)]
        row.append("–" if each.prefix_reuse is None else percent(each.prefix_reuse))
        row.append(duration(facts.budget_ms) if facts.budget_ms else "–")
        rows.append([*row, "yes" if facts.streaming else "no"])
    return rows


def _setting(plan: Plan) -> list[list[str]]:
    rows = [["Tier", "Weight", "Window", "Target", "p95", "Within target"]]
    p95s = _p95s(plan, plan.best)
    for name, aim in plan.aims.items():
        keys, within = plan.config["tiers"][tier_name(name)], plan.best.attainment.get(name)
        row = [tier_name(name), figure(keys["weight"]), duration(keys["window_ms"])]
        got = ["–", "–"] if within is None else [duration(p95s[name]), percent(within)]
        rows.append([*row, duration(aim.target.ms), *got])
    return rows


def _cost_section(advice: Advice, plan: Plan, price: float) -> Section:
    costs = dict(zip(("As advised", "No batching"), _costs(advice, plan, price), strict=True))
    table = [["", "Workers", "Enough", "Per million tokens", "If workers were never idle"]]
    for name, cost in costs.items():
        prices = map(figure, (cost.per_million_tokens, cost.per_million_tokens_if_full))
        table.append([name, f"{cost.workers:,}", "yes" if cost.is_enough else "no", *prices])
    prices_by_name = {name: cost.per_million_tokens for name, cost in costs.items()}
    by_cost = charts.bars(
        "Cost per million tokens", f"At {price:g} a worker-hour", prices_by_name, figure
    )
    return Section("Cost", table, charts=[by_cost, lambda: _knee(plan)()])


def _knee(plan: Plan) -> Chart:
    lines: dict[str, list[charts.Point]] = {name: [] for name in plan.aims}
    for times, trial in plan.growth().items():
        for name, p95_ms in _p95s(plan, trial).items():
            lines[name] += [charts.Point(times, p95_ms)] if p95_ms < inf else []
    title, x_name = (
        "The knee: latency as traffic grows",
        "Times the peak's traffic, on these workers",
    )
    return charts.latency(title, x_name, lines, y_name="p95 of what is answered")


def _windows(plan: Plan) -> list[str]:
    if plan.best.choice.window or not any(aim.may_wait for aim in plan.aims.values()):
        return []
    return ["Waiting windows were tried, and saved next to nothing: batches fill as work queues."]
