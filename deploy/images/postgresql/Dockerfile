# From the repository's root: docker build -t pennant-postgresql:17 deploy/images/postgresql
FROM debian:trixie-slim
COPY packages.txt /usr/share/pennant/packages.txt
# The account exists before the packages create it, so that its id does not depend on them.
# en_US.UTF-8 is the locale of databases that the official image created.
RUN groupadd --gid 999 postgres && useradd --uid 999 --gid 999 --home-dir /var/lib/postgresql postgres \
    && install -d -o 999 -g 999 /var/lib/postgresql \
    && mkdir /etc/postgresql-common && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive xargs apt-get install --yes --no-install-recommends </usr/share/pennant/packages.txt \
    && localedef --inputfile en_US --charmap UTF-8 en_US.UTF-8 \
    && install -d -o 999 -g 999 -m 3777 /run/postgresql \
    && rm -rf /var/lib/apt/lists/* /etc/ssl/private/ssl-cert-snakeoil.key /etc/ssl/certs/ssl-cert-snakeoil.pem
ENV LANG=C.UTF-8 PATH=/usr/lib/postgresql/17/bin:$PATH
USER 999:999
