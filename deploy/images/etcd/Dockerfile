# From the repository's root: docker build -t pennant-etcd:3.5 deploy/images/etcd
FROM debian:trixie-slim
# Debian 13 has etcd 3.5.16, which accepts compaction without a password. The official executables are static.
COPY --from=gcr.io/etcd-development/etcd:v3.5.30 /usr/local/bin/etcd /usr/local/bin/etcdctl /usr/local/bin/etcdutl /usr/local/bin/
COPY packages.txt /usr/share/pennant/packages.txt
# The account exists before the packages create it, so that its id does not depend on them.
RUN groupadd --gid 999 etcd && useradd --uid 999 --gid 999 --home-dir /data etcd \
    && install -d -o 999 -g 999 /data \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive xargs apt-get install --yes --no-install-recommends </usr/share/pennant/packages.txt \
    && rm -rf /var/lib/apt/lists/*
ENV LANG=C.UTF-8
WORKDIR /data
USER 999:999
