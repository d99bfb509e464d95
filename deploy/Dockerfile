# From the repository's root: docker build -f deploy/Dockerfile -t NAME .
FROM rust:1.100-trixie AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock README.md ./
COPY benches benches
COPY deploy/chart deploy/chart
COPY policies policies
COPY src src
RUN cargo build --profile image --locked --no-default-features --bin pennant

# The statically linked helm that `pennant up`, the previews and the tests also use.
FROM mambaorg/micromamba:2 AS helm
RUN micromamba create --yes --prefix /tmp/helm --channel conda-forge kubernetes-helm=4.2.0

# A C library and certificate authorities, with no shell and no package manager.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /source/target/image/pennant /usr/local/bin/pennant
COPY --from=helm --chown=0:0 /tmp/helm/bin/helm /usr/local/bin/helm
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/pennant"]
CMD ["hub"]
