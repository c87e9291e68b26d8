"""The back door behind `Emulator`'s methods: no faults, no rate limit, no log."""

from __future__ import annotations

from tfckpt_hooks.testing._faults import plan_from_json
from tfckpt_hooks.testing._server.calls import json_object
from tfckpt_hooks.testing._server.injector import Injector
from tfckpt_hooks.testing._server.replies import ApiError, Reply, json_reply
from tfckpt_hooks.testing._server.request_log import RequestLog
from tfckpt_hooks.testing._server.resources import media_reply, object_resource
from tfckpt_hooks.testing._server.store import Store, Target
from tfckpt_hooks.testing._server.wire import Exchange
from tfckpt_hooks.testing._settings import CONTROL_PATH


def obey(exchange: Exchange, store: Store, faults: Injector, log: RequestLog) -> Reply:
    order = exchange.path[len(CONTROL_PATH) :]
    query = exchange.query
    target = Target(query.get("bucket", ""), query.get("name", ""), rate_limited=False)
    if order in ("requests", "take_requests"):
        return json_reply(log.rows(clear=order == "take_requests"))
    if order == "names":
        return json_reply([name for name, _ in store.entries(target.bucket, target.name)])
    if order == "read":
        return media_reply(exchange, store.get(target))
    if order == "describe":
        return json_reply(object_resource(store.get(target)))
    with store.lock:
        if order == "folders":
            return json_reply(store.features.folders(target.bucket, target.name))
        if order == "billable_bytes":
            live = sum(s.size for _, s in store.entries(target.bucket, target.name) if s)
            return json_reply(live + store.features.retained_bytes(target.bucket, target.name))

    if order == "update":
        store.update(target, json_object(exchange.document()))
    elif order == "advance":
        store.features.skipped_seconds += float(exchange.document())
    elif order == "write":
        store.put(target, [store.blobs.write(exchange.body())], {})
    elif order == "delete":
        store.delete(target)
    elif order == "create_bucket":
        store.create_bucket(f"{target.bucket}/{target.name}".rstrip("/"))
    elif order == "set_faults":
        faults.replace(plan_from_json(exchange.document()))
    else:
        raise ApiError(404, f"No such order: {order}")
    return Reply(204)
