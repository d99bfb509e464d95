# inspect.sh DIRECTORY OUTPUT_FILE: reports on one pod's volumes, which are mounted under DIRECTORY.
# The report is "empty", "data", or for the layouts of the shipped definitions "data TERM [LEADER]".
set -eu
exec >"$2"

# Lock files are empty, and a name that ends in .new is an unfinished copy.
has_files() {
  [ -r "$1" ] && [ -x "$1" ] || return 0
  for path in "$1"/*; do
    case $path in */lost+found | *.new) continue ;; esac
    if [ -d "$path" ]; then
      if has_files "$path"; then return 0; fi
    elif [ -s "$path" ]; then
      return 0
    fi
  done
  return 1
}

for volume in "$1"/*; do
  term=0
  leader=
  if [ -s "$volume/pgdata/PG_VERSION" ]; then
    for path in "$volume"/pgdata/pg_wal/*.history; do
      name=${path##*/}
      [ ! -e "$path" ] || term=$((0x${name%.history}))
    done
    [ -e "$volume/pgdata/standby.signal" ] || leader=$KB_POD_NAME
  elif [ -s "$volume/sentinel.conf" ]; then
    while read -r _ directive _ value _; do
      case $directive in
        monitor) leader=${value%%.*} ;;
        config-epoch) term=$value ;;
      esac
    done <"$volume/sentinel.conf"
  elif [ ! -d "$volume/etcd/member/wal" ]; then
    continue
  fi
  echo "data $term $leader"
  exit
done
if has_files "$1"; then echo data; else echo empty; fi
