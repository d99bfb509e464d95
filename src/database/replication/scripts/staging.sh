# staging.sh DIRECTORY STEP [COMMAND...]: one step of an offline restore, on each volume that is mounted under DIRECTORY.
# The restore command writes to $work/new. The existing data only ever moves, by renames, so every step can be
# interrupted and run again, and `revert` undoes any prefix of `install`.
set -eu
work=.pennant-restore

# for_each_entry DIRECTORY FUNCTION [ARGUMENT]
for_each_entry() {
  for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    case ${entry##*/} in "$work" | lost+found | set-aside-*) continue ;; esac
    if [ -e "$entry" ] || [ -L "$entry" ]; then "$2" "$entry" "${3:-}"; fi
  done
}
move_entry() { mv "$1" "$2/"; }
remove_entry() { rm -rf "$1"; }
# State that a restore command leaves in place, such as Sentinel's epoch, is in small files at the top of the volume.
copy_small_file() {
  if [ -f "$1" ] && [ "$(wc -c <"$1")" -le 1048576 ]; then cp -p "$1" "$2/"; fi
}

prepare_volume() {
  rm -rf $work
  mkdir -p $work/new
  for_each_entry . copy_small_file $work/new
}

discard_volume() { rm -rf $work/new; }

install_volume() {
  if [ -d $work/new ]; then
    mkdir -p $work/old
    for_each_entry . move_entry $work/old
    mv $work/new $work/installing
  fi
  if [ ! -d $work/installed ]; then
    for_each_entry $work/installing move_entry .
    mv $work/installing $work/installed
  fi
  sync . $work
}

revert_volume() {
  if [ -d $work/installing ] || [ -d $work/installed ]; then
    for_each_entry . remove_entry
  fi
  rm -rf $work/new $work/installing $work/installed
  for_each_entry $work/old move_entry .
  sync .
}

directory=$1
step=$2
shift 2
status=0
# What a failed command wrote may have filled the volume.
if [ "$step" = run ]; then
  "$@" && exit || status=$?
  step=discard
fi
for volume in "$directory"/*; do
  cd "$volume"
  "${step}_volume"
done
exit $status
