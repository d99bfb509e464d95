#!/bin/bash
# s3.sh ACCESS_KEY SECRET_KEY: starts an S3 server at https://s3.lab.test, on the network between the members.
set -euo pipefail
source "$(dirname "$0")/common.sh"
export PATH=$PATH:$LAB/executables/bin

mkdir -p "$STATE/s3/data"
cd "$STATE/s3"
key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)
openssl req -x509 "${key[@]}" -keyout ca.key -out ca.crt -subj /CN=s3-ca -addext keyUsage=critical,keyCertSign
openssl req -x509 "${key[@]}" -keyout server.key -out server.crt -subj /CN=s3.lab.test -CA ca.crt -CAkey ca.key \
  -addext basicConstraints=critical,CA:FALSE -addext subjectAltName=DNS:s3.lab.test,IP:10.203.0.1
cat >identities.json <<END
{"identities": [{"name": "lab", "credentials": [{"accessKey": "$1", "secretKey": "$2"}],
  "actions": ["Admin", "Read", "Write", "List", "Tagging"]}]}
END
setsid weed server -dir data -ip 10.203.0.1 -master.telemetry=false -master.volumeSizeLimitMB 256 -volume.max 1000 \
  -s3 -s3.port 8333 -s3.port.https 443 -s3.port.iceberg 0 -s3.config identities.json \
  -s3.cert.file server.crt -s3.key.file server.key >weed.log 2>&1 </dev/null &
pid=$!
echo "$pid" >pid
retry_command 180 bash -c ': </dev/tcp/10.203.0.1/443'
touch ready
