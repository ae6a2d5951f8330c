"""The named steps of tuning. A recipe lists those that run, so any one of them can be switched off."""

from enum import Enum


class Step(str, Enum):
    """The values are part of the recipe's format."""

    EQUALIZATION = "equalization"
    RECTIFIER_RESCALING = "rectifier_rescaling"
    RANGE_SEARCH = "range_search"
    DYNAMIC_INPUT_BALANCING = "dynamic_input_balancing"
    WEIGHT_REFIT = "weight_refit"
    SCALE_SEARCH = "scale_search"
    GPTQ = "gptq"
    CHANNEL_FEEDBACK = "channel_feedback"
    BIAS_CORRECTION = "bias_correction"

    STEADY_NORMALIZATIONS = "steady_normalizations"
    INPUT_SMOOTHING = "input_smoothing"
    INPUT_ROTATION = "input_rotation"
    OUTPUT_SCALING = "output_scaling"
    OUTLIER_SPLITTING = "outlier_splitting"


# These rewrite the graph into its mixed form, before it is planned.
MIXED_FORM_STEPS = (
    Step.STEADY_NORMALIZATIONS,
    Step.INPUT_SMOOTHING,
    Step.INPUT_ROTATION,
    Step.OUTPUT_SCALING,
    Step.OUTLIER_SPLITTING,
)
# These improve a plan, and are kept only if the file scores better with them.
PLAN_STEPS = tuple(step for step in Step if step not in MIXED_FORM_STEPS)
