"""Clients for Redis and Sentinel."""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness.database import ReplicaGroup


def send_command(group: ReplicaGroup, address: str, *arguments: str, port: int = 6379) -> Any:
    """Sends one command on a new connection. Returns None on a Redis error."""
    connection = redis.Connection(
        host=address,
        port=port,
        password=group.password,
        socket_connect_timeout=0.2,
        socket_timeout=3,
        decode_responses=True,
        retry=Retry(NoBackoff(), 0),
    )
    try:
        connection.send_command(*arguments)
        return connection.read_response()
    except redis.RedisError:
        return None
    finally:
        connection.disconnect()


def get_primary_name(group: ReplicaGroup, address: str) -> str | None:
    """Returns the name of the pod at `address`, if it is a primary."""
    if (send_command(group, address, "ROLE") or [None])[0] != "master":
        return None
    setting = send_command(group, address, "CONFIG", "GET", "replica-announce-ip")
    return str(setting[1].split(".")[0]) if setting else None


def get_sentinel_state(group: ReplicaGroup, address: str) -> dict[str, str]:
    fields = send_command(group, address, "SENTINEL", "MASTER", group.name, port=26379) or []
    return dict(zip(fields[::2], fields[1::2], strict=True))


def can_fail_over(group: ReplicaGroup) -> bool:
    """Whether every Sentinel has discovered every other pod, which takes up to ten seconds after a start."""
    peer_count = str(len(group.list_pods()) - 1)
    states = [get_sentinel_state(group, address) for address in group.list_addresses()]
    return all(
        (state.get("flags"), state.get("num-slaves"), state.get("num-other-sentinels"))
        == ("master", peer_count, peer_count)
        for state in states
    )
