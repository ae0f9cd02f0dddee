"""Submitting batches, and reading their results, with the official client."""

import json

from tests.server_process import eventually

OVER = ("completed", "failed", "expired", "cancelled")


def request(custom_id, body, url="/v1/embeddings"):
    body = body if isinstance(body, dict) else {"input": body}
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def jsonl(bodies, url="/v1/embeddings"):
    return "".join(json.dumps(request(*each, url)) + "\n" for each in enumerate(bodies)).encode()


def upload(client, content, **options):
    return client.files.create(file=("requests.jsonl", content), purpose="batch", **options)


def submit(client, given, url="/v1/embeddings", window="24h", **options):
    file = upload(client, given if isinstance(given, bytes) else jsonl(given, url))
    return client.batches.create(
        input_file_id=file.id, endpoint=url, completion_window=window, **options
    )


def until(client, batch, condition=lambda batch: batch.status in OVER):
    return eventually(lambda: condition(now := client.batches.retrieve(batch.id)) and now)


def results(client, batch):
    """The batch's output and error rows by custom_id. Checks that each id appears once."""
    files = [
        [json.loads(line) for line in client.files.content(id_).text.splitlines()] if id_ else []
        for id_ in (batch.output_file_id, batch.error_file_id)
    ]
    counts = batch.request_counts
    assert sorted(int(r["custom_id"]) for rows in files for r in rows) == [*range(counts.total)]
    assert [*map(len, files)] == [counts.completed, counts.failed]
    return [{int(row["custom_id"]): row for row in rows} for rows in files]
