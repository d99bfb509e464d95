# Pushing the tag vVERSION attaches the binaries, the images and the chart to a draft release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

env:
  TAG: ${{ github.ref_name }}
  GH_REPO: ${{ github.repository }}
  RUSTUP_TOOLCHAIN: "1.100"

defaults:
  run:
    shell: bash

jobs:
  chart:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Check that the tag is the version of the crate and the chart
        run: |
          grep --fixed-strings --line-regexp "version = \"${TAG#v}\"" Cargo.toml
          grep --fixed-strings --line-regexp "appVersion: ${TAG#v}" deploy/chart/Chart.yaml
      - run: helm package deploy/chart
      - run: gh release create "$TAG" --draft --verify-tag --notes-file CHANGELOG.md "pennant-${TAG#v}.tgz"
        env:
          GH_TOKEN: ${{ github.token }}

  binary:
    needs: chart
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          # macOS has no static C library, so these link only to the system's own libraries.
          - {runner: macos-15, target: aarch64-apple-darwin}
          - {runner: macos-15, target: x86_64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes musl-tools
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET"
      - run: cargo build --profile image --locked --target "$TARGET" --bin pennant
      - name: Check that the binary is static
        if: runner.os == 'Linux'
        run: file "target/$TARGET/image/pennant" | grep --extended-regexp 'static(ally|-pie) linked'
      - run: tar -czf "pennant-$TAG-$TARGET.tar.gz" LICENSE -C "target/$TARGET/image" pennant
      - run: gh release upload "$TAG" "pennant-$TAG-$TARGET.tar.gz"
        env:
          GH_TOKEN: ${{ github.token }}

  images:
    needs: chart
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Build the images, under the names that the hub and the database definitions use
        run: |
          images=("pennant:${TAG#v}")
          docker build --file deploy/Dockerfile --tag "${images[0]}" .
          for directory in deploy/images/*; do
            engine=$(basename "$directory")
            image=$(grep --only-matching --max-count=1 "pennant-$engine:[0-9.]*" "policies/databases/$engine.yaml")
            docker build --tag "$image" "$directory"
            images+=("$image")
          done
          docker save "${images[@]}" | gzip >"pennant-$TAG-images-amd64.tar.gz"
      - run: gh release upload "$TAG" "pennant-$TAG-images-amd64.tar.gz"
        env:
          GH_TOKEN: ${{ github.token }}
