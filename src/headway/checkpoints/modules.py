"""Reads a sentence-transformers model's modules, and finds which of them lead to its output."""

from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from headway.checkpoints.files import Json, read_json
from headway.errors import SetupError

TOKENS, SENTENCE, SCORES = "token_embeddings", "sentence_embedding", "scores"
TRANSFORMERS = ("Transformer", "MLMTransformer")
# By the transformer's task: the field of its output that is used, and the feature that this gives.
TASK_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", TOKENS),
    "fill-mask": ("logits", TOKENS),
    "sequence-classification": ("logits", SCORES),
    "text-generation": ("logits", "causal_logits"),
    "any-to-any": ("logits", "causal_logits"),
}
# The feature that a module reads unless its settings name another, and the one that it writes.
FEATURES = {
    "Pooling": (TOKENS, SENTENCE),
    "SpladePooling": (TOKENS, SENTENCE),
    "LogitScore": ("causal_logits", SCORES),
    "Dense": (SENTENCE, None),
    "LayerNorm": (SENTENCE, None),
    "Normalize": (SENTENCE, None),
}
UNSUPPORTED = {
    "Router": "sends queries and documents through different modules",
    "Asym": "sends queries and documents through different modules",
    "StaticEmbedding": "averages fixed token vectors, with no transformer",
    "SparseStaticEmbedding": "gives tokens fixed weights, with no transformer",
    "WordEmbeddings": "looks up fixed word vectors, with no transformer",
    "BoW": "counts words, with no transformer",
    "CLIPModel": "embeds images and captions",
    "SparseAutoEncoder": "makes a dense vector sparse",
    "WeightedLayerPooling": "mixes the states of several layers",
    "MultiVectorMask": "keeps a vector for each token, as ColBERT does",
}


class Module(Struct, frozen=True):
    """A sentence-transformers module."""

    kind: str
    folder: str

    def settings(self) -> Json:
        settings: Json = read_json(Path(self.folder, "config.json"), {})
        return settings


class Pipeline(NamedTuple):
    folder: Path  # of the transformer
    settings: Json  # of the transformer's module
    task: str | None  # the transformer's, if the checkpoint says
    modules: list[Module]  # from the transformer to the output
    scores: bool  # whether that output is a cross-encoder's


def read_pipeline(root: Path, model_type: str | None) -> Pipeline:
    """`model_type` is the class of sentence-transformers that saved the model."""
    transformer, *modules = _listed(root)
    if model_type in ("MultiVectorEncoder", "ColBERT"):
        raise SetupError(f"it is a {model_type} model, which gives a vector for each token")
    folder = Path(transformer.folder)
    settings = read_json(min(folder.glob("sentence_*_config.json"), default=folder / "absent"), {})
    task = "fill-mask" if transformer.kind == "MLMTransformer" else settings.get("transformer_task")
    # Modules pass named features along, so the order in the list does not tell what feeds what.
    paths = {_output(task or "feature-extraction", settings): list[Module]()}
    for module in modules:
        (source, target), own = FEATURES[module.kind], module.settings()
        source = own.get("module_input_name") or source
        if source in paths:
            paths[own.get("module_output_name") or target or source] = [*paths[source], module]
        elif modules[0].kind != "Pooling" and source == SENTENCE:  # the pooling is configured
            paths[own.get("module_output_name") or source] = [module]
        else:
            raise SetupError(f"its {module.kind} module reads {source}, which no module writes")
    scores = model_type == "CrossEncoder" or (SCORES in paths and not model_type)
    scores = scores or task == "sequence-classification"
    if scores and modules and SCORES not in paths:
        raise SetupError("it is a CrossEncoder, and none of its modules writes scores")
    used = paths.get(SCORES if scores else SENTENCE, paths.get(TOKENS, []))
    return Pipeline(folder, settings, task, used, scores)


def _listed(root: Path) -> list[Module]:
    plain = [{"type": "sentence_transformers.Transformer", "path": ""}]
    modules: list[Module] = []
    for listed in read_json(root / "modules.json", plain):
        name, kind = listed["type"], listed["type"].rpartition(".")[2]
        allowed = {*FEATURES, "Dropout"} if modules else TRANSFORMERS
        if kind not in allowed or not name.startswith("sentence_transformers."):
            does = f"{UNSUPPORTED[kind]}, and " if kind in UNSUPPORTED else ""
            raise SetupError(f"the module {name} {does}needs a runner of your own")
        if kind != "Dropout":
            modules.append(Module(kind, str(root / listed["path"])))
    if not modules:
        raise SetupError(f"{root / 'modules.json'} lists no modules")
    return modules


def _output(task: str, settings: Json) -> str:
    """The name of the feature that the transformer gives for text."""
    if task not in TASK_OUTPUTS:
        raise SetupError(f"its transformer_task, {task}, needs a runner of your own")
    field, feature = TASK_OUTPUTS[task]
    modalities = settings.get("modality_config")
    if modalities is None:
        return feature
    call = modalities.get("message") or modalities.get("text")
    if call is None:
        raise SetupError(f"it is not a text model: its inputs are {', '.join(modalities)}")
    method, name = call.get("method"), call.get("method_output_name")
    if method != "forward" or name not in (field, [field]):
        raise SetupError(
            f"its modality_config takes {name or 'the output'} from {method}, and Headway takes "
            f"{field} from forward; it needs a runner of your own"
        )
    return str(settings.get("module_output_name") or feature)
