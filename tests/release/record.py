"""Writes a release's pins and samples: `python -m tests.release.record NEW_FOLDER`."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from tests.checkpoints import save_embedder
from tests.release import test_configuration, test_http, test_stored
from tests.server_process import HEADWAY, SMOL, command, eventually
from tests.upstream_mock import Mock

HIDDEN = {
    "serve": {"--max-concurrent-requests=", "--tokenization-workers=", "--uds-path="}
    | {"--disable-spans"}
}
TEXTS = ["These rows were embedded before the stop.", "hold", "So was this one, café and all."]


def write(file, found):
    """A field that a longer fact names is left out."""
    with file.open("w") as out:
        for heading, facts in found.items():
            implied = {
                fact[: cut.start()] for fact in facts for cut in re.finditer("[.:=?[]", fact)
            }
            words = " ".join(sorted(facts - implied))
            rows = textwrap.wrap(words, 98, break_long_words=False, break_on_hyphens=False)
            print(heading, *rows, sep="\n  ", file=out)


def commands():
    found = {}
    for name in re.findall(r"^  (\w+)", command("--help").stdout.partition("Commands:")[2], re.M):
        found[name] = set(HIDDEN.get(name, ()))
        for entry in re.findall(r"^  (-.*?)(?:  |$)", command(name, "--help").stdout, re.M):
            words = entry.replace(",", "").replace(" / ", " ").split()
            end = "" if words[-1].startswith("-") else "="
            found[name] |= {word + end for word in words if word.startswith("-")} - {"--help"}
    return found


def traffic(folder, stored):
    chat = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    more = f'models.chat = {{ source = "{SMOL}", kv_cache_tokens = 2048 }}'
    with test_stored.noting(folder, more) as server:
        for tenant, path, body in [
            ("search", "/v1/embeddings", {"input": "One text."}),
            ("search", "/embed", {"inputs": ["Two", "texts."]}),
            ("search", "/v1/chat/completions", chat),
            ("team", "/v1/chat/completions", chat | {"stream": True}),
            ("team", "/embed", {"inputs": "fail"}),
            ("team", "/embed", {"inputs": []}),
        ]:
            server.http.post(path, json=body, headers={"x-headway-tenant": tenant})
        (stored / "profile.json").write_bytes(server.http.get("/admin/profile").content)
    shutil.copy(folder / "requests.jsonl", stored)
    shutil.copy(folder / "state/usage.sqlite3", stored / "state")
    return {"usage": test_stored.printed("usage", "--state-dir", folder / "state")}


def batches(folder, stored):
    def run(texts, is_there):
        line = {"method": "POST", "url": "/v1/embeddings"}
        rows = [line | {"custom_id": t, "body": {"model": "noting", "input": t}} for t in texts]
        upload = {"file": ("input.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))}
        file = http.post("/v1/files", data={"purpose": "batch"}, files=upload).json()["id"]
        asked = {"input_file_id": file, "endpoint": line["url"], "metadata": {"note": "kept"}}
        id_ = http.post("/v1/batches", json=asked).json()["id"]
        return eventually(lambda: is_there(b := http.get(f"/v1/batches/{id_}").json()) and b)

    with test_stored.noting(folder) as server:
        (http := server.http).headers.update(test_stored.TEAM)
        made = [
            run(["first", "fail"], lambda batch: batch["status"] == "completed"),
            run(["twice", "twice"], lambda batch: batch["status"] == "failed"),
            run(["one", "hold", "three"], lambda batch: batch["request_counts"]["completed"] == 2),
        ]
        files = http.get("/v1/files").json()["data"]
        contents = {file["id"]: test_stored.content(server, file["id"]) for file in files}
        shutil.copytree(folder / "state/batches", stored / "state/batches")  # as a crash leaves it
        (folder / "notes/go").touch()
    by_status = {batch["status"]: batch for batch in made}
    return {"at": int(time.time()), "files": files, "contents": contents, "batches": by_status}


def partial(folder, stored):
    (stored / "texts.txt").write_text("".join(f"{text}\n" for text in TEXTS))
    with test_stored.noting(folder) as server:
        one_by_one = ["--url", server.url, "--request-size", "1", "--concurrency", "1"]
        arguments = [HEADWAY, "embed", "texts.txt", "-o", "out.npy", *one_by_one]
        with subprocess.Popen(arguments, cwd=stored) as embedding:
            eventually(lambda: "hold" in (folder / "notes/seen").read_text().splitlines())
            embedding.terminate()
        (folder / "notes/go").touch()


def main(out, scratch):
    def fresh():
        return Path(tempfile.mkdtemp(dir=scratch))

    (stored := out / "stored").mkdir(parents=True)
    write(out / "commands.txt", commands())
    upstream, tiny, folder = Mock().start(), save_embedder(fresh() / "tiny"), fresh()
    try:
        write(out / "defaults.txt", test_configuration.defaults(fresh(), upstream))
        with test_http.everything(folder, tiny, upstream) as server:
            tour = test_http.Tour(server, folder)
            write(out / "answers.txt", tour.answers)
            write(out / "metrics.txt", tour.metrics)
            write(out / "requests.txt", test_http.requests(server))
            write(out / "bench.txt", test_http.bench(server))
    finally:
        upstream.stop()
    test_stored.start_sleeper(stored / "state")
    shown = traffic(fresh(), stored) | batches(fresh(), stored)
    (stored / "shown.json").write_text(json.dumps(shown, indent=1) + "\n")
    partial(fresh(), stored)
    write(out / "plans.txt", test_stored.fields(test_stored.plans(stored)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), scratch)
