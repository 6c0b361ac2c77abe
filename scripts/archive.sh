#!/usr/bin/env bash
# Packs a binary that runs here with its shell completions, manual and licences, and prints the archive's path.
# From the repository's root: scripts/archive.sh BINARY TARGET FOLDER
set -euo pipefail
binary=$1 target=$2
mkdir -p "$3"
out=$(cd "$3" && pwd)
version=$("$binary" --version)
name=foveate-${version##* }-$target
staging=$(mktemp -d)
trap 'rm -r "$staging"' EXIT

mkdir -p "$staging/$name/completions"
for pair in bash:foveate.bash zsh:_foveate fish:foveate.fish powershell:_foveate.ps1; do
  "$binary" completions "${pair%:*}" >"$staging/$name/completions/${pair#*:}"
done
cp -R README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT crates/foveate-data/assets/label-font-LICENSE.txt \
  docs recipes samples "$staging/$name"

if [[ $target == *windows* ]]; then
  archive=$out/$name.zip
  cp "$binary.exe" "$staging/$name"
  (cd "$staging" && python -m zipfile --create "$archive" "$name")
else
  archive=$out/$name.tar.gz
  cp "$binary" "$staging/$name"
  tar -C "$staging" -czf "$archive" "$name"
fi
echo "$archive"
