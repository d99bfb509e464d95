"""The lab's S3 server, SeaweedFS, which pods of every member reach over TLS with path-style addressing."""

import fcntl
import hashlib
import hmac
import http.client
import ssl
from contextlib import closing
from datetime import UTC, datetime
from urllib.parse import quote
from xml.etree import ElementTree

from harness.namespaces import LAB_STATE_DIRECTORY, run_script
from harness.suite import expect, wait_until


class S3Server:
    host = "s3.lab.test"
    endpoint = f"https://{host}"
    # The suite has no DNS, so it uses the address, which is also in the certificate.
    address = "10.203.0.1"
    region = "us-east-1"
    access_key = "lab-access-key"
    secret_key = "lab-secret-key"
    ca_file = LAB_STATE_DIRECTORY / "s3/ca.crt"

    def __init__(self) -> None:
        """Starts the server unless it is running. All fleets share it."""
        with (LAB_STATE_DIRECTORY / "s3.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (LAB_STATE_DIRECTORY / "s3/ready").exists():
                run_script("s3.sh", self.access_key, self.secret_key)

    def send_request(self, method: str, path: str, query: dict[str, str], body: bytes = b"") -> tuple[int, bytes]:
        """Sends a request with Signature Version 4, and returns the response's status and body."""
        timestamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
        body_hash = hashlib.sha256(body).hexdigest()
        headers = {"host": self.address, "x-amz-content-sha256": body_hash, "x-amz-date": timestamp}
        query_string = "&".join(f"{key}={quote(value, safe='')}" for key, value in sorted(query.items()))
        header_lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        header_names = ";".join(headers)
        request = "\n".join([method, quote(path), query_string, header_lines, header_names, body_hash])
        scope = f"{timestamp[:8]}/{self.region}/s3/aws4_request"
        message = "\n".join(["AWS4-HMAC-SHA256", timestamp, scope, hashlib.sha256(request.encode()).hexdigest()])
        signature = f"AWS4{self.secret_key}".encode()
        for part in (*scope.split("/"), message):
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.access_key}/{scope}, "
            f"SignedHeaders={header_names}, Signature={signature.hex()}"
        )
        context = ssl.create_default_context(cafile=self.ca_file)
        with closing(http.client.HTTPSConnection(self.address, context=context, timeout=60)) as connection:
            connection.request(method, f"{quote(path)}?{query_string}", body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def call_api(self, method: str, path: str, query: dict[str, str], body: bytes = b"") -> bytes:
        status, response = self.send_request(method, path, query, body)
        expect(status < 300, f"S3 {method} {path} returned {status}: {response!r}")
        return response

    def create_bucket(self, bucket: str) -> None:
        """Creates `bucket` unless it exists."""
        wait_until(f"bucket {bucket} to exist", lambda: self.send_request("PUT", f"/{bucket}", {})[0] in (200, 409))

    def list_keys(self, bucket: str, prefix: str = "") -> list[str]:
        keys: list[str] = []
        query = {"list-type": "2", "prefix": prefix}
        while True:
            page = ElementTree.fromstring(self.call_api("GET", f"/{bucket}", query))
            keys += [key.text or "" for key in page.iterfind("{*}Contents/{*}Key")]
            if not (token := page.findtext("{*}NextContinuationToken")):
                return keys
            query["continuation-token"] = token

    def read_object(self, bucket: str, key: str) -> bytes:
        return self.call_api("GET", f"/{bucket}/{key}", {})

    def write_object(self, bucket: str, key: str, content: bytes) -> None:
        self.call_api("PUT", f"/{bucket}/{key}", {}, content)

    def delete_object(self, bucket: str, key: str) -> None:
        self.call_api("DELETE", f"/{bucket}/{key}", {})
