#!/bin/bash
# Writes each entry of the ConfigMaps in policies/databases to DIRECTORY/MANIFEST/KEY, for the linters.
set -euo pipefail

directory=${1:?usage: $0 DIRECTORY}
rm -rf "$directory"
for manifest in "$(dirname "$0")"/../../../policies/databases/*.yaml; do
  output_directory=$directory/$(basename -s .yaml "$manifest")
  mkdir -p "$output_directory/etc"
  # The paths from which pods source these files.
  ln -s . "$output_directory/scripts"
  ln -s ../../agent "$output_directory/etc/pennant"
  awk -v directory="$output_directory" '
    /^  [A-Za-z._-]+: \|$/ { path = directory "/" substr($1, 1, length($1) - 1); blank_lines = ""; next }
    /^$/ { blank_lines = blank_lines "\n"; next }
    !/^    / { path = "" }
    path ~ /\.sh$/ { gsub(/\{\{[^}]*\}\}/, "0") }
    path { print blank_lines substr($0, 5) >path; blank_lines = "" }
  ' "$manifest"
done
grep --recursive --files-with-matches '^#!' "$directory" | xargs chmod +x
