# shellcheck shell=bash
# Functions shared by the lab's scripts. LAB is the directory of its executables, images and state.

export STATE=$LAB/state

exit_with_error() {
  echo "lab: $*" >&2
  exit 1
}

# retry_command SECONDS COMMAND...
retry_command() {
  local deadline=$((SECONDS + $1))
  until "${@:2}" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || exit_with_error "still failing after $1 s: ${*:2}"
    sleep 0.5
  done
}

# Starts a server in the background, with its log in the current directory.
start_server() {
  "$@" >>"$1.log" 2>&1 &
}

# Puts containerd, runc and iptables on PATH.
use_container_runtime() {
  runtime=$LAB/executables/runtime/usr
  export PATH=$runtime/bin:$runtime/sbin:$PATH
  export LD_LIBRARY_PATH=$runtime/lib/x86_64-linux-gnu XTABLES_LIBDIR=$runtime/lib/x86_64-linux-gnu/xtables
}

# load_cluster DIRECTORY: exports the cluster's name, addresses and kubeconfig.
load_cluster() {
  INDEX=$(<"$1/index")
  export INDEX CLUSTER=$1 NAME=${1##*/} KUBECONFIG=$1/kubeconfig HOME=$1 PATH=$PATH:$LAB/executables/bin
  export ADDRESS=10.200.0.$INDEX SIDE=10.201.$INDEX.2 SERVICES=10.96.$INDEX PODS=10.244.$INDEX
}

# start_in_namespaces SCRIPT ARGUMENT...: runs SCRIPT as the first process of new namespaces, and sets `pid` to its PID.
start_in_namespaces() {
  rm -f ready
  setsid unshare --mount --net --pid --uts --ipc --cgroup --fork --mount-proc "$STATE/container/$1" "${@:2}" \
    >>"${1%.sh}.log" 2>&1 </dev/null &
  retry_command 30 pgrep --parent $!
  pid=$(pgrep --parent $!)
  echo "$pid" >pid
}

# Waits until the process of start_in_namespaces has created the file `ready`.
wait_until_ready() {
  until [[ -e ready ]]; do
    [[ -e /proc/$pid ]] || exit_with_error "$PWD did not start:"$'\n'"$(tail -n 5 ./*.log)"
    sleep 0.5
  done
}
