"""`/info`."""

import re

from headway import __version__
from headway.api.http import HttpContext
from headway.api.serialize import dumps
from headway.checkpoints.encoder import EncoderSpec
from headway.scheduling.admission import MAX_JOBS
from headway.tasks.encode.local_requests import Describe


async def info(http: HttpContext) -> bytes:
    """One model's description and limits. With several, name it: `?model=` or `/models/NAME/`."""
    model = await http.run(Describe(model=http.request.query_params.get("model")))
    commit = re.search(r"/snapshots/([0-9a-f]{40})", model.spec.folder)
    source = model.config.source or model.name
    return dumps(
        {
            "model_id": source.partition("@")[0] if commit else source,
            "model_sha": commit[1] if commit else None,
            "model_dtype": model.loaded.dtype,
            "served_model_name": model.name,
            "model_type": _model_type(model.spec),
            "max_concurrent_requests": MAX_JOBS,
            "max_input_length": model.spec.max_length,
            "max_batch_tokens": model.loaded.plan.max_tokens,
            "max_batch_requests": model.loaded.plan.max_rows,
            "max_client_batch_size": http.service.config.server.max_inputs,
            "auto_truncate": model.config.truncate,
            "tokenization_workers": 1,
            "version": __version__,
            "sha": None,
            "docker_label": None,
        }
    )


def _model_type(spec: EncoderSpec) -> dict[str, object]:
    if not spec.labels:
        pooling = "+".join(spec.pooling).replace("lasttoken", "last_token")
        return {"embedding": {"pooling": pooling or "custom"}}
    labels = {
        "id2label": {str(index): label for index, label in enumerate(spec.labels)},
        "label2id": {label: index for index, label in enumerate(spec.labels)},
    }
    return {"reranker" if spec.task == "rerank" else "classifier": labels}
