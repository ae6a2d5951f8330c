"""Each output's task, as a recipe holds it: worked out for a new recipe, and read from a recorded one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from tfq_post.evaluate.tasks import DECIDING, Task, stated_tasks
from tfq_post.graph.model import Model
from tfq_post.graph.names import output_labels
from tfq_post.options import Options
from tfq_post.recipe.conflicts import contradiction
from tfq_post.recipe.entries import Decides, Output, TaskKind
from tfq_post.recipe.recipe import Recipe

Tasks = Sequence[Sequence[Task]]  # by entry, then by output


def with_tasks(recipe: Recipe, model: Model, tasks: Tasks, options: Options) -> Recipe:
    """The recipe, with each output's task and where its logits may be clipped."""
    if model.unrunnable:
        return recipe  # the tasks are those of the tensors before the op that cannot be run
    outputs = dict(recipe.outputs)
    for labels, entry_tasks in zip(output_labels(model), tasks):
        for label, task in zip(labels, entry_tasks):
            outputs[label] = replace(
                outputs.get(label, Output()),
                task=cast(TaskKind, task.kind),
                is_logits=task.is_logits,
                is_guess=task.is_guess,
                clipped_for=_clipped_for(task, options),
            )
    return replace(recipe, outputs=outputs)


def _clipped_for(task: Task, options: Options) -> Decides | None:
    # `min_sqnr` asks for the logits' own values.
    if task.is_guess or (task.is_logits and options.min_sqnr is not None):
        return None
    if task.kind in DECIDING:
        return "logit threshold" if task.is_logits else "threshold"
    # Programs also rank classes, so their logits are clipped only for a task that was stated.
    return "top logit" if task.is_logits and options.task else None


def recorded_tasks(recipe: Recipe, model: Model, inferred: Tasks, options: Options) -> Tasks:
    """The recipe's tasks, and the `inferred` ones for the outputs that it has none for."""
    if model.unrunnable:
        return inferred
    stated, tasks = stated_tasks(model, options.task), []
    for entry, labels, entry_tasks in zip(model.entries, output_labels(model), inferred):
        tasks.append(list(entry_tasks))
        for position, (name, label) in enumerate(zip(entry.output_names, labels)):
            if (output := recipe.outputs.get(label)) and output.task:
                if name in stated and entry_tasks[position].kind != output.task:
                    raise contradiction(f"task={stated[name]!r} for output {name!r}", f"has {output.task!r}")
                tasks[-1][position] = Task(output.task, output.is_logits, output.is_guess)
    return tasks
