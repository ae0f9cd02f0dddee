"""Says so when a checkpoint has weights that its forward pass leaves out."""

import re
from collections.abc import Iterable

from headway.checkpoints.encoder import EncoderSpec, Json
from headway.errors import SetupError
from headway.models.phrases import ASK_FOR_TRUST, listed

# Left from pretraining, or constants that older versions of transformers saved.
LEFTOVERS = re.compile(
    r"(\w+\.)?pooler\.(dense\.)?(weight|bias)$"
    r"|(cls\.(predictions|seq_relationship)|lm_head|predictions|sop_classifier|vocab_\w+)\."
    r"|(lm|mask|generator|discriminator)_(predictions|lm_head)\.|(lm_loss|pred_layer)\."
    r"|(.*\.)?(position_ids|token_type_ids|inv_freq|masked_bias|attn\.bias|final_logits_bias)$"
)
TASK_HEADS = re.compile(
    r"(classifier|pre_classifier|classification_head|score|qa_outputs|head|(model\.)?decoder)\."
    r"|(sequence_summary|logits_proj|multiple_choice_head)\."
)
WITH_A_TASK_HEAD = re.compile(
    r"(Classification|MaskedLM|PreTraining|QuestionAnswering|MultipleChoice|Generation)$"
)


def has_scoring_head(spec: EncoderSpec) -> bool:
    """Whether the logits come from a sequence-classification head in the transformer's files."""
    return bool(spec.labels) and not spec.pooling and not spec.score_tokens


def check_unused(names: Iterable[str], spec: EncoderSpec, config: Json, trust: bool) -> str | None:
    """A warning about unused weights, apart from the heads of other tasks.

    Raises if they belong to the checkpoint's own code, which computes something else with them.
    """
    unused = sorted(name for name in names if not LEFTOVERS.match(name))
    architecture = (config.get("architectures") or [""])[0]
    has_other_head = WITH_A_TASK_HEAD.search(architecture) or config.get("is_encoder_decoder")
    if has_other_head and not has_scoring_head(spec):
        unused = [name for name in unused if not TASK_HEADS.match(name)]
    if not unused:
        return None
    if config.get("auto_map") and not trust:
        raise SetupError(
            f"transformers' own {config['model_type']} model has no place for the weights "
            f"{listed(unused)}; {ASK_FOR_TRUST}"
        )
    return f"a {config['model_type']} model has no place for {listed(unused)}, so they are not used"
