"""What the measured figures show: poor outputs, metrics that fell or say nothing, and missed budgets."""

import math
from collections.abc import Iterator, Mapping, Sequence

from tfq_post.errors import plural
from tfq_post.evaluate.causes import PortTrial
from tfq_post.evaluate.scores import MetricScore, OutputScore
from tfq_post.evaluate.tasks import Task
from tfq_post.evaluate.verdict import UNUSABLE_SQNR
from tfq_post.ops.targets import default_port_type
from tfq_post.recipe.recipe import INTEGER_SCHEMES
from tfq_post.report.records import ENOUGH_TO_CLAIM, Finding, Record
from tfq_post.report.request import Request

_AMPLE_SQNR, _LEAST_RAISE = 28.0, 8.0  # well clear of every limit, since the fix must work at the first try
_FOR_DECISIONS = 16.0  # dB; about 6 times fewer changes
_FOR_LOGITS = 65.0  # dB; their depths flatter the figure
_AMPLE_GROWTH = 0.03  # of the squared error against the labels
_CHANCE_CAUSES = (
    "Check that the labels number the classes in the order, and by the spelling, that training used; that there are "
    "no more classes than outputs; and that the data is preprocessed as in training."
)


def accuracy_findings(
    report: Record, tasks: Sequence[Task], request: Request, cause: str = "", ports: Sequence[PortTrial] = ()
) -> Iterator[Finding]:
    """`tasks` are those of the report's outputs, and `cause` is a sentence on where the error comes from."""
    if report.validated_on == "random":
        severity = "warning" if report.scheme in INTEGER_SCHEMES and not report.calibration_samples else "note"
        message = "Accuracy was not measured: with no data, the file was only run on random input."
        yield Finding("not_validated", severity, message, "Give `validation_data`.")
        return
    fix = _way_to_accuracy(report, tasks, request, ports)
    for output, task in zip(report.outputs, tasks):
        # A decision that the float model never changes needs no more than a constant.
        if output.is_constant and output.task != "state" and (output.problem or output.positives is None):
            message = f"Output {output.name!r} is constant: the same for every sample, although the float one varies."
            yield Finding("constant_output", "warning", message, fix)
        if output.positives == 0 and not output.problem and (task.is_logits or (output.task_sqnr or 0) < UNUSABLE_SQNR):
            message = (
                f"The decisions of output {output.name!r} are unproven: no validation sample comes near a positive."
            )
            way = "Give data with positives, as arrays so that they can be found, and as `validation_data` too."
            yield Finding("not_validated", "warning", message, way)
        if output.problem:
            message = f"Accuracy is poor: output {output.name!r} {output.problem}.{cause}"
            may_clip = task.kind == "binary" and task.is_guess and request.is_tuned
            hint = f" If it holds logits, state that with task={{{output.name!r}: 'binary'}}." if may_clip else ""
            yield Finding("poor_accuracy", "warning", message, fix + hint)
    for score in report.metrics:
        if score.has_fallen:
            message = f"{_named(score, report)} went from {score.original:.4g} to {score.quantized:.4g}"
            yield Finding("poor_accuracy", "warning", f"Accuracy is poor: {message}.{cause}", fix)


def _named(score: MetricScore, report: Record) -> str:
    return f"{score.name} of {score.output!r}" if len(report.outputs) > 1 else score.name


def _way_to_accuracy(report: Record, tasks: Sequence[Task], request: Request, ports: Sequence[PortTrial]) -> str:
    """The change of options that should mend a poor result."""
    recipe, target = request.recipe, request.target
    needed = max((_needed_sqnr(o, task, report.metrics) for o, task in zip(report.outputs, tasks)), default=0)
    budget = f"min_sqnr={min(math.ceil(max(needed, (request.budget.min_sqnr or 0) + _LEAST_RAISE)), 120)}"
    budget += " with `validation_data`" if report.validated_on == "calibration" else ""
    if recipe.io != "float" and any(o.sqnr < needed + 3 for _, alone in ports for o in alone.outputs):
        budget = f"io='float' and {budget}"
    if "recipe" in request.chosen:
        return "Make a new recipe for these weights and data, by leaving `recipe` out."
    if request.budget.max_bytes:
        step = f"drop `max_bytes` and set {budget}"
    elif not target.integer_only:
        step = f"set {budget}, which raises just the layers at fault"
    elif "int16" in target.schemes and default_port_type(recipe) != "int16":
        step = "use scheme='int16'"
        step += ", io='int16'" if recipe.io else ""
        step += ", weight_bits=8" if recipe.weight_bits == 4 else ""
    else:
        step = f"let some layers run in float, with target='litert', integer_only=False and {budget}"
    suspects = [f"`{name}`" for name in request.chosen if name != "task"]
    return f"Check {' and '.join(suspects)}; or {step}." if suspects else f"{step[0].upper()}{step[1:]}."


def _needed_sqnr(output: OutputScore, task: Task, metrics: Sequence[MetricScore]) -> float:
    """The plain SQNR at which this output would be good, if all its errors shrank alike."""
    has_fallen = any(score.has_fallen and score.output == output.name for score in metrics)
    if not (output.problem or has_fallen or output.is_constant) or output.task_sqnr is None:
        return 0.0
    raises = [_LEAST_RAISE, _AMPLE_SQNR - output.task_sqnr, _FOR_DECISIONS if output.positives or has_fallen else 0]
    raises.append(10 * math.log10(max((output.error_growth or 1) ** 2 - 1, 1e-9) / _AMPLE_GROWTH))
    return max(output.sqnr + max(raises), _FOR_LOGITS if task.is_logits and output.positives else _AMPLE_SQNR)


def budget_findings(report: Record, request: Request) -> Iterator[Finding]:
    limited = request.budget.limited_metrics(report.metrics)
    void = [score for score, _ in limited if score.at_chance]
    goal = f"The budget ({report.budget.goal}) is not met" if report.budget else ""
    for score in void or [score for score in report.metrics[:1] if score.at_chance]:
        message = f"the float model's {_named(score, report)}, {score.original:.4g}, is no better than chance"
        if void:
            yield Finding("budget_missed", "warning", f"{goal}: {message}, so no drop could show.", _CHANCE_CAUSES)
        else:
            yield Finding("metric_at_chance", "note", f"On these labels {message}.", _CHANCE_CAUSES)
    if request.budget.max_drop is not None and not limited:
        message = (
            f"{goal}: no metric suits these labels. The float model is at chance on them, or predicts another thing."
        )
        yield Finding("budget_missed", "warning", message, f"Pass `metric`, or use `min_sqnr`. {_CHANCE_CAUSES}")
    elif report.budget and not report.budget.met and not void:
        yield from _missed(report, goal, limited, request)
    if limited and (count := min(score.samples for score, _ in limited)) < ENOUGH_TO_CLAIM:
        message = (
            f"Only {plural(count, 'labelled sample')} measured the drop, which proves little: a fault in "
            f"{1 - 0.05 ** (1 / count):.0%} of the data could hide from so few."
        )
        yield Finding("few_labels", "note", message, "Give several hundred as `validation_data`.")


def _missed(
    report: Record, goal: str, limited: Sequence[tuple[MetricScore, float]], request: Request
) -> Iterator[Finding]:
    """A missed arena has a finding of its own."""
    worst = min((output.sqnr for output in report.outputs), default=report.sqnr)
    reached = [f"{worst:.1f} dB", f"{report.quantized_bytes:,} bytes"]
    reached += [f"a drop of {score.drop:.4f} in {_named(score, report)}" for score, _ in limited]
    budget, relaxed = request.budget, []
    if not budget.fits_size(report.quantized_bytes):
        relaxed.append(f"max_bytes={report.quantized_bytes}")
    if budget.min_sqnr is not None and worst < budget.min_sqnr:
        relaxed.append(f"min_sqnr={math.floor(worst) - 3}")
    if drops := [score.drop for score, limit in limited if score.drop > limit]:
        relaxed.append("`max_drop`" if isinstance(budget.max_drop, Mapping) else f"max_drop={2 * max(drops):.2g}")
    found, otherwise = "The best found", ""
    if "recipe" in request.chosen:
        found, otherwise = "The recipe's file", ", or search again by leaving `recipe` out"
    elif not budget.fits_size(report.quantized_bytes):
        otherwise = ", or train a smaller model: no choice of weights is more than 2% smaller"
    if relaxed or not budget.max_arena:
        message = f"{goal}. {found} has {', '.join(reached)}."
        yield Finding("budget_missed", "warning", message, f"Relax it to {' and '.join(relaxed)}{otherwise}.")
