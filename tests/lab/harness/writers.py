"""One connection to each engine behind a common interface, and a writer that uses it during a fault."""

import base64
import http.client
import json
import select
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

import psycopg
import redis
from psycopg.pq import ExecStatus
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness.cluster import JsonObject
from harness.load import LoadWriter

CLIENT_TIMEOUT_SECONDS = 2
CLIENT_ERRORS = (OSError, http.client.HTTPException, psycopg.Error, redis.RedisError)


class Connection(ABC):
    """A session that stores sequence numbers in named streams. Each method can raise one of `CLIENT_ERRORS`."""

    @abstractmethod
    def __init__(self, address: str, password: str, timeout_seconds: float) -> None: ...

    @abstractmethod
    def write_number(self, stream: str, number: int) -> None: ...

    @abstractmethod
    def read_numbers(self, stream: str) -> set[int]: ...

    @abstractmethod
    def get_socket_descriptor(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...


class PostgresqlConnection(Connection):
    def __init__(self, address: str, password: str, timeout_seconds: float, user: str = "app") -> None:
        self._timeout_seconds = timeout_seconds
        self._connection = psycopg.connect(
            host=address, user=user, password=password, dbname="app", connect_timeout=CLIENT_TIMEOUT_SECONDS
        )

    def run_query(self, statement: str) -> list[str]:
        """Returns the first column. The timeout is the client's, because a frozen server enforces none."""
        connection, values, error_message = self._connection.pgconn, [], b""
        connection.send_query(statement.encode())
        while True:
            while connection.is_busy():
                if not select.select([connection.socket], [], [], self._timeout_seconds)[0]:
                    raise TimeoutError(f"no response within {self._timeout_seconds} s")
                connection.consume_input()
            if not (result := connection.get_result()):
                break
            if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
                error_message = result.error_message or b"the statement failed"
            values += [(result.get_value(row, 0) or b"").decode() for row in range(result.ntuples)]
        if error_message:
            raise psycopg.OperationalError(error_message.decode())
        return values

    def write_number(self, stream: str, number: int) -> None:
        self.run_query(f"INSERT INTO writes VALUES ('{stream}', {number})")

    def read_numbers(self, stream: str) -> set[int]:
        try:
            return set(map(int, self.run_query(f"SELECT number FROM writes WHERE stream = '{stream}'")))
        except psycopg.OperationalError as error:
            if 'relation "writes" does not exist' in str(error):
                return set()
            raise

    def get_socket_descriptor(self) -> int:
        return self._connection.pgconn.socket

    def close(self) -> None:
        self._connection.close()


class RedisConnection(Connection):
    def __init__(self, address: str, password: str, timeout_seconds: float, port: int = 6379) -> None:
        self._connection = redis.Connection(
            host=address,
            port=port,
            password=password,
            socket_connect_timeout=CLIENT_TIMEOUT_SECONDS,
            socket_timeout=timeout_seconds,
            decode_responses=True,
            retry=Retry(NoBackoff(), 0),
        )
        self._connection.connect()

    def send_command(self, *arguments: str | int) -> list[str]:
        self._connection.send_command(*arguments)
        response = self._connection.read_response()
        return response if isinstance(response, list) else [str(response)]

    def write_number(self, stream: str, number: int) -> None:
        self.send_command("SADD", stream, number)

    def read_numbers(self, stream: str) -> set[int]:
        return set(map(int, self.send_command("SMEMBERS", stream)))

    def get_socket_descriptor(self) -> int:
        return self._connection._sock.fileno() if self._connection._sock else -1

    def close(self) -> None:
        self._connection.disconnect()


class EtcdConnection(Connection):
    def __init__(self, address: str, password: str, timeout_seconds: float) -> None:
        self._connection = http.client.HTTPConnection(address, 2379, timeout=CLIENT_TIMEOUT_SECONDS)
        self._headers: dict[str, str] = {}
        self._headers["Authorization"] = self.call_api("auth/authenticate", name="root", password=password)["token"]
        self._connection.sock.settimeout(timeout_seconds)

    def call_api(self, path: str, **request: object) -> JsonObject:
        self._connection.request("POST", f"/v3/{path}", json.dumps(request), self._headers)
        response = self._connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise OSError(body.decode())
        return dict(json.loads(body))

    def write_number(self, stream: str, number: int) -> None:
        self.call_api("kv/put", key=base64.b64encode(f"{stream}/{number}".encode()).decode())

    def read_numbers(self, stream: str) -> set[int]:
        start, end = (base64.b64encode(f"{stream}{suffix}".encode()).decode() for suffix in "/0")
        pairs = self.call_api("kv/range", key=start, range_end=end, keys_only=True).get("kvs", [])
        return {int(base64.b64decode(pair["key"]).rpartition(b"/")[2]) for pair in pairs}

    def get_socket_descriptor(self) -> int:
        return self._connection.sock.fileno() if self._connection.sock else -1

    def close(self) -> None:
        self._connection.close()


class StreamWriter(LoadWriter):
    """Writes on one connection until a write fails or takes `timeout_seconds`, and only then opens another."""

    def __init__(
        self, connection_type: type[Connection], address: str, password: str, timeout_seconds: float, stream: str
    ) -> None:
        super().__init__()
        self.stream = stream
        self.errors: list[str] = []
        self._connect: Callable[[], Connection] = lambda: connection_type(address, password, timeout_seconds)
        self._connection: Connection | None = None

    def try_write(self, sequence_number: int) -> bool:
        try:
            self._connection = self._connection or self._connect()
            self._connection.write_number(self.stream, sequence_number)
        except CLIENT_ERRORS as error:
            self.errors.append(str(error))
            if self._connection:
                self._connection.close()
            self._connection = None
            self.stop_event.wait(0.1)
        return self._connection is not None

    def __exit__(self, *arguments: object) -> None:
        self.stop_event.set()
        # This interrupts a write that would otherwise block until its timeout.
        if connection := self._connection:
            with suppress(*CLIENT_ERRORS, ValueError):
                stream_socket = socket.socket(fileno=connection.get_socket_descriptor())
                with suppress(OSError):
                    stream_socket.shutdown(socket.SHUT_RDWR)
                stream_socket.detach()
        super().__exit__(*arguments)
        if self._connection:
            self._connection.close()

    def has_written_for(self, seconds: float) -> bool:
        """Whether writes have been acknowledged for the last `seconds`, with no gap over 1 s."""
        now = time.monotonic()
        for later, earlier in pairwise([now, *reversed(list(self.acknowledged.values()))]):
            if later - earlier > 1:
                return False
            if now - earlier >= seconds:
                return True
        return False

    def compute_lost_seconds(self, lost_numbers: set[int]) -> float:
        """Returns for how long the database acknowledged the writes in `lost_numbers`, not counting gaps over 1 s."""
        times = [self.acknowledged[number] for number in sorted(lost_numbers)]
        return sum(later - earlier for earlier, later in pairwise(times) if later - earlier <= 1)
