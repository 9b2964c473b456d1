"""The yardstick: a plain gate on FastAPI, httpx and SQLite.

    HINDSIGHT_GATE_DATA=FOLDER python bench/baseline.py config.yaml

It keeps a row per document, joins appends with a newline, commits once per request and submits
again after any failure. It is here to be measured against, and is not safe to use.
"""

import asyncio
import json
import os
import sqlite3
import sys
import time
import uuid
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx
import uvicorn
import yaml
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

NOT_RELAYED = {"connection", "keep-alive", "transfer-encoding", "content-length", "host", "content-encoding"}
config = yaml.load(Path(sys.argv[1]).read_text(), yaml.BaseLoader)
pace = {key: float(value) for key, value in config["drain"].items() if key.endswith("_seconds")}
upstream = httpx.AsyncClient(base_url=config["hindsight_base_url"], trust_env=False, timeout=60)
flushing = asyncio.Event()
folder = Path(os.environ["HINDSIGHT_GATE_DATA"])
folder.mkdir(exist_ok=True)
db = sqlite3.connect(folder / "queue.db")
db.executescript("""
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS queue (id INTEGER PRIMARY KEY, bank, doc, item, state);
    CREATE INDEX IF NOT EXISTS by_key ON queue (bank, doc, state);
""")


def in_window():
    now = datetime.now(ZoneInfo(config["timezone"])).strftime("%H:%M")
    spans = [(window["start"], window["end"]) for window in config["windows"]]
    return any(start <= now < end if start < end else not end <= now < start for start, end in spans)


async def deliver(bank, item):
    reply = await upstream.post(f"{bank}/memories", json={"items": [json.loads(item)], "async": True})
    operation = reply.raise_for_status().json()["operation_id"]
    deadline = time.monotonic() + 3600
    while time.monotonic() < deadline:
        status = (await upstream.get(f"{bank}/operations/{operation}")).json()["status"]
        if status not in ("pending", "processing"):
            return status == "completed"
        await asyncio.sleep(pace["op_poll_interval_seconds"])
    return False


async def drain():
    while True:
        row = db.execute("SELECT id, bank, item FROM queue ORDER BY id LIMIT 1").fetchone()
        if row is None:
            flushing.clear()
        if row is None or not (flushing.is_set() or in_window()):
            await asyncio.sleep(pace["poll_interval_seconds"])
            continue
        with db:
            db.execute("UPDATE queue SET state = 'inflight' WHERE id = ?", row[:1])
        try:
            done = await deliver(*row[1:])
        except (httpx.HTTPError, KeyError, ValueError):
            done = False
        if done:
            with db:
                db.execute("DELETE FROM queue WHERE id = ?", row[:1])
        await asyncio.sleep(pace["spacing_seconds"] if done else 1)


@asynccontextmanager
async def lifespan(app):
    task = asyncio.create_task(drain())
    yield
    task.cancel()


app = FastAPI(lifespan=lifespan, openapi_url=None)


class Retain(BaseModel):
    items: list[dict]


@app.post("/v1/{ns}/banks/{bank}/memories")
async def retain(ns: str, bank: str, body: Retain):
    path = f"/v1/{ns}/banks/{bank}"
    with db:
        for item in body.items:
            doc = item.get("document_id") or str(uuid.uuid4())
            query = "SELECT id, item FROM queue WHERE bank = ? AND doc = ? AND state = 'pending'"
            if pending := db.execute(query, (path, doc)).fetchone():
                if item.get("update_mode") == "append":
                    old = json.loads(pending[1])
                    item |= {"content": f"{old['content']}\n{item['content']}", "update_mode": old.get("update_mode")}
                db.execute("UPDATE queue SET item = ? WHERE id = ?", (json.dumps(item), pending[0]))
            else:
                db.execute("INSERT INTO queue VALUES (NULL, ?, ?, ?, 'pending')", (path, doc, json.dumps(item)))
    count = len(body.items)
    return {"success": True, "bank_id": bank, "items_count": count, "async": True, "operation_id": str(uuid.uuid4())}


@app.post("/admin/flush")
async def flush():
    flushing.set()


@app.get("/healthz")
async def healthz():
    return {"status": "ok"}


@app.get("/metrics")
async def metrics():
    return Response(f"hindsight_gate_queue_depth {db.execute('SELECT count(*) FROM queue').fetchone()[0]}\n")


@app.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def forward(request: Request):
    target = request.scope["raw_path"].decode() + (f"?{request.url.query}" if request.url.query else "")
    headers = {name: value for name, value in request.headers.items() if name not in NOT_RELAYED}
    reply = await upstream.request(request.method, target, content=await request.body(), headers=headers)
    kept = {name: value for name, value in reply.headers.items() if name not in NOT_RELAYED}
    return Response(reply.content, reply.status_code, kept)


if __name__ == "__main__":
    host, port = config["listen"].rsplit(":", 1)
    uvicorn.run(app, host=host, port=int(port), log_level="error")
