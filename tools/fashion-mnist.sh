#!/usr/bin/env bash
# Prints a folder that holds Fashion-MNIST (Zalando Research, MIT licence), fetching it into CACHE if need be.
set -euo pipefail
folder=$1/fashion-mnist
sums='5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b  t10k-images-idx3-ubyte.gz
0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34  t10k-labels-idx1-ubyte.gz
c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888  train-images-idx3-ubyte.gz
bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9  train-labels-idx1-ubyte.gz'
# Debian packs the files again, so the hashes are of what they unpack to.
holds_data() {
  local sum name
  while read -r sum name; do
    [[ $(gzip -dc "$1/$name" 2>/dev/null | sha256sum) == "$sum  -" ]] || return 1
  done <<<"$sums"
}

for candidate in "${FASHION_MNIST:-}" /usr/share/datasets/fashion-mnist "$folder"; do
  if [[ -d $candidate ]] && holds_data "$candidate"; then echo "$candidate" && exit; fi
done

echo "dev: fetching Fashion-MNIST into $folder" >&2
mkdir -p "$folder"
cd "$folder"
if command -v apt-get >/dev/null &&
  { apt-get download -qq dataset-fashion-mnist || { apt-get update -qq && apt-get download -qq dataset-fashion-mnist; }; } >&2; then
  dpkg-deb --fsys-tarfile dataset-fashion-mnist_*.deb | tar -x --wildcards --transform 's|.*/||' '*-ubyte.gz'
  rm dataset-fashion-mnist_*.deb
else
  while read -r _ name; do
    curl -fsSLO "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/$name"
  done <<<"$sums"
fi
holds_data "$folder" || { echo "dev: the files in $folder do not have Fashion-MNIST's hashes" >&2 && exit 1; }
echo "$folder"
