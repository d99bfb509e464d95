#!/bin/bash
# Builds the images of deploy/images from their package lists, and substitutes for the official images that tests use.
set -euo pipefail
# shellcheck source=../container/common.sh
source "$(dirname "$0")/../container/common.sh"
source "$(dirname "$0")/packages.sh"

readonly ROOT=$LAB/images/root IMAGE_PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

# unpack_debian_base PACKAGE...: starts an image from these and the parts of Debian's base that scripts use.
unpack_debian_base() {
  mkdir -p "$ROOT"/{run,var}
  ln -s ../run "$ROOT/var/run"
  unpack_packages "$ROOT" /dev/null coreutils dash findutils grep sed "$@"
  install -d -m 1777 "$ROOT/tmp"
  echo 'root:x:0:0::/root:/bin/sh' >"$ROOT/etc/passwd"
  echo 'root:x:0:' >"$ROOT/etc/group"
  echo 'hosts: files dns' >"$ROOT/etc/nsswitch.conf"
}

# add_account NAME HOME
add_account() {
  echo "$1:x:999:999::$2:/bin/sh" >>"$ROOT/etc/passwd"
  echo "$1:x:999:" >>"$ROOT/etc/group"
  install -d -o 999 -g 999 "$ROOT$2"
}

# pack_image NAME CONFIG: turns the image's files into a one-layer archive that containerd imports.
pack_image() (
  cd "$LAB/images"
  tar -C "$ROOT" --numeric-owner -cf layer.tar .
  printf '{"architecture":"amd64","os":"linux","config":%s,"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$2" "$(openssl sha256 -r layer.tar | cut -d' ' -f1)" >config.json
  printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$1" >manifest.json
  tar --remove-files -cf image.tar manifest.json config.json layer.tar
  mv image.tar "${1//[\/:]/_}.image"
)

# build_image NAME FUNCTION ARGUMENT...: FUNCTION gets NAME and the arguments.
build_image() {
  rm -rf "$ROOT"
  build_once "$LAB/images/${1//[\/:]/_}.image" "$2" "$1" "${@:3}"
  rm -rf "$ROOT"
}

build_pause() {
  select_release trixie
  unpack_packages "$ROOT" /dev/null catatonit
  pack_image "$1" '{"Entrypoint":["/usr/bin/catatonit","-P"]}'
}

build_busybox() {
  local applet
  select_release trixie
  unpack_packages "$ROOT" /dev/null busybox-static
  for applet in $("$ROOT/bin/busybox" --list | grep -vx busybox); do ln -s busybox "$ROOT/bin/$applet"; done
  install -d -m 1777 "$ROOT/tmp"
  pack_image "$1" '{"Env":["PATH='$IMAGE_PATH'"],"Cmd":["sh"]}'
}

# build_engine NAME ENGINE PACKAGE...: does what the engine's Dockerfile and the packages' installation scripts do.
build_engine() {
  local path=$IMAGE_PATH working_directory=/data
  select_release trixie
  unpack_debian_base bash diffutils gzip hostname libc-bin mawk tar util-linux "${@:3}"
  ln -s mawk "$ROOT/usr/bin/awk"
  cat "$ROOT"/usr/share/ca-certificates/mozilla/*.crt >"$ROOT/etc/ssl/certs/ca-certificates.crt"
  if [[ $2 == postgresql ]]; then
    path=/usr/lib/postgresql/${1##*:}/bin:$path working_directory=/
    add_account postgres /var/lib/postgresql
    install -d -o 999 -g 999 -m 3777 "$ROOT/run/postgresql"
    install -d -o 999 -g 999 "$ROOT"/var/{lib,log,spool}/pgbackrest
    chroot "$ROOT" localedef --inputfile en_US --charmap UTF-8 en_US.UTF-8
    chroot "$ROOT" sh -c 'python3 -m compileall -qq /usr/lib/python3*'
    rm -rf "$ROOT/usr/share/i18n"
  else
    add_account "$2" /data
  fi
  pack_image "$1" '{"User":"999:999","WorkingDir":"'$working_directory'","Env":["PATH='"$path"'","LANG=C.UTF-8"]}'
}

build_postgresql_15() {
  select_release bookworm
  unpack_debian_base bash libc-bin util-linux postgresql-15
  rm -rf "$ROOT"/usr/lib/x86_64-linux-gnu/{libperl*,perl} "$ROOT"/usr/share/{i18n,perl} "$ROOT"/usr/bin/{psql,pg_*}
  add_account postgres /var/lib/postgresql
  install -d -o 999 -g 999 -m 3777 "$ROOT/run/postgresql"
  pack_image "$1" '{"Cmd":["postgres"],"StopSignal":"SIGINT",
    "Env":["PATH='$IMAGE_PATH':/usr/lib/postgresql/15/bin","LANG=C.UTF-8","PGDATA=/var/lib/postgresql/data"]}'
}

build_redis_7() {
  select_release bookworm
  unpack_debian_base bash util-linux redis-tools
  mkdir -p "$ROOT/usr/local/bin"
  mv "$ROOT"/usr/bin/redis-* "$ROOT/usr/local/bin/"
  ln -s redis-check-rdb "$ROOT/usr/local/bin/redis-server"
  ln -s redis-check-rdb "$ROOT/usr/local/bin/redis-sentinel"
  add_account redis /data
  pack_image "$1" '{"Cmd":["redis-server"],"WorkingDir":"/data","Env":["PATH='$IMAGE_PATH'"]}'
}

build_etcd_3_4() {
  select_release bookworm
  unpack_debian_base
  install -D -t "$ROOT/usr/local/bin" "$LAB"/executables/bin/{etcd,etcdctl}
  pack_image "$1" '{"Cmd":["/usr/local/bin/etcd"],"Env":["PATH='$IMAGE_PATH'"]}'
}

definitions=$(realpath "$(dirname "$0")/../../../deploy/images")
mkdir -p "$LAB/images" "$LAB/apt/trixie/sources"
# The lab reaches no registry, so Debian's etcd replaces the official executables of the Dockerfile. Debian testing has
# the same version. Once it has another, apt selects Debian 13's 3.5.16, which fails only `etcd_authentication`.
echo 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian forky main' \
  >"$LAB/apt/trixie/sources/forky.list"
cat >"$LAB/apt/preferences" <<END
Package: etcd-client etcd-server
Pin: version 3.5.3*
Pin-Priority: 990

Package: *
Pin: release n=forky
Pin-Priority: 100
END
export APT_CONFIG=$LAB/apt/apt.conf
echo "Dir::Etc::preferences \"$LAB/apt/preferences\";" >"$APT_CONFIG"

build_image registry.k8s.io/pause:3.10 build_pause
build_image docker.io/library/busybox:latest build_busybox
for directory in "$definitions"/*/; do
  mapfile -t packages <"$directory/packages.txt"
  [[ $directory != */etcd/ ]] || packages+=(etcd-client etcd-server)
  name=$(sed -n 's/^#.* docker build -t \([^ ]*\) .*/\1/p' "$directory/Dockerfile")
  build_image "docker.io/library/$name" build_engine "$(basename "$directory")" "${packages[@]}"
done
# The definitions of release 0.1.0 use these. The substitutes have the same paths, users and stop signals.
build_image docker.io/library/postgres:15-bookworm build_postgresql_15
build_image docker.io/library/redis:7.0.15-bookworm build_redis_7
build_image quay.io/coreos/etcd:v3.4.16 build_etcd_3_4
