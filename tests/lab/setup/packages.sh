# shellcheck shell=bash
# Unpacks Debian packages into the lab's directory, installing nothing on the host.

umask 022

# build_once PATH COMMAND...: rebuilds PATH with COMMAND if this file, COMMAND's function or its arguments have changed.
build_once() {
  local checksum
  checksum=$({ cat "${BASH_SOURCE[0]}" && echo "${@:2}" && type "$2"; } | sha256sum)
  [[ $(cat "$1.checksum" 2>/dev/null) == "$checksum" ]] && return
  echo "lab: preparing $1" >&2
  rm -rf "$1" "$1.checksum"
  "${@:2}"
  echo "$checksum" >"$1.checksum"
}

# select_release CODENAME: later calls of unpack_packages download from this Debian release.
select_release() {
  apt_directory=$LAB/apt/$1
  [[ " ${updated_releases:-} " != *" $1 "* ]] || return 0
  mkdir -p "$apt_directory"/{lists/partial,cache/archives/partial,sources}
  local keyring='[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]'
  echo "deb $keyring http://deb.debian.org/debian $1 main" >"$apt_directory/sources/debian.list"
  echo "deb $keyring http://deb.debian.org/debian-security $1-security main" >>"$apt_directory/sources/debian.list"
  run_apt update
  updated_releases+=" $1"
}

run_apt() {
  apt-get -qq -o Dir::State::lists="$apt_directory/lists" -o Dir::Cache="$apt_directory/cache" \
    -o Dir::Etc::sourcelist=/dev/null -o Dir::Etc::sourceparts="$apt_directory/sources" \
    -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false -o Acquire::Languages=none -o Debug::NoLocking=true "$@"
}

# unpack_packages ROOT STATUS PACKAGE...: the packages, and those of their dependencies that the dpkg status file lacks.
unpack_packages() {
  local root=$1 debs=$apt_directory/debs name
  rm -rf "$debs"
  mkdir -p "$debs/partial" "$root"
  run_apt -o Dir::State::status="$2" -o Dir::Cache::archives="$debs" \
    install --download-only --reinstall --no-install-recommends "${@:3}" >/dev/null
  # PostgreSQL's JIT compiler is half the size of its image, and no test uses it.
  rm -f "$debs"/lib{llvm,z3}*.deb
  for name in bin sbin lib lib64; do
    mkdir -p "$root/usr/$name"
    ln -sfn "usr/$name" "$root/$name"
  done
  for name in "$debs"/*.deb; do
    dpkg-deb --fsys-tarfile "$name" |
      tar -x -C "$root" --keep-directory-symlink --exclude=./usr/share/{doc,info,locale,man} \
        --exclude='./usr/lib/postgresql/*/lib/'{bitcode,'llvmjit*'}
  done
  rm -rf "$debs"
}
