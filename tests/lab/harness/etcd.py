"""An etcd client that uses the JSON gateway."""

import base64
import http.client
import json
from contextlib import closing

from harness.cluster import JsonObject
from harness.database import ReplicaGroup
from harness.load import LoadWriter


class EtcdError(OSError):
    """etcd responded with a status other than 200."""


def encode_base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def send_request(address: str, path: str, request: JsonObject, token: str = "") -> JsonObject:
    with closing(http.client.HTTPConnection(address, 2379, timeout=2)) as connection:
        connection.request("POST", f"/v3/{path}", json.dumps(request), {"Authorization": token} if token else {})
        response = connection.getresponse()
        body = response.read()
    if response.status != 200:
        raise EtcdError(body.decode())
    return dict(json.loads(body))


def authenticate(address: str, password: str) -> str:
    return str(send_request(address, "auth/authenticate", {"name": "root", "password": password})["token"])


def list_voting_members(group: ReplicaGroup) -> dict[str, str]:
    """Returns member ids by name. A learner's key is `learner ID`, so that it never equals a voter's."""
    token = authenticate(group.service, group.password)
    members = send_request(group.service, "cluster/member/list", {}, token)["members"]
    return {
        f"learner {member['ID']}" if member.get("isLearner") else member.get("name", ""): member["ID"]
        for member in members
    }


class ServiceWriter(LoadWriter):
    """Puts keys through the leader Service. etcd acknowledges each only while it has a quorum."""

    def __init__(self, group: ReplicaGroup) -> None:
        super().__init__()
        self._group = group
        self._token = ""

    def try_write(self, sequence_number: int) -> bool:
        try:
            self._token = self._token or authenticate(self._group.service, self._group.password)
            send_request(self._group.service, "kv/put", {"key": encode_base64(f"load/{sequence_number}")}, self._token)
        except (OSError, http.client.HTTPException):
            self._token = ""
        return bool(self._token)

    def find_missing_writes(self, address: str) -> set[int]:
        acknowledged = set(self.acknowledged)
        request = {"key": encode_base64("load/"), "range_end": encode_base64("load0"), "keys_only": True}
        pairs = send_request(address, "kv/range", request, authenticate(address, self._group.password)).get("kvs", [])
        return acknowledged - {int(base64.b64decode(pair["key"]).removeprefix(b"load/")) for pair in pairs}
