#!/bin/sh
# sync.sh REPOSITORY INTERVAL COMMAND: runs COMMAND, once or every INTERVAL seconds.
#
# Copying tools write in any order, and some in place. So COMMAND fills $MIRROR, which the server
# does not see, and only after it succeeds are the files hard-linked into the repository.
set -eu
cd "$1"
export MIRROR="$PWD/.sync/mirror"
mkdir -p "$MIRROR"

# link FROM TO: gives TO what it lacks, each file whole, and updates in their order.
link() {
  (cd "$1" && find . -type f ! -path '*/.*') >.sync/files
  sort -t / -k 3,3n .sync/files | while IFS= read -r file; do
    # shellcheck disable=SC3013 # dash, bash and BusyBox all have it
    if [ "$1/$file" -ef "$2/$file" ]; then continue; fi
    mkdir -p "$2/${file%/*}"
    ln -f "$1/$file" .sync/file
    mv -f .sync/file "$2/$file"
  done
}

publish() {
  rm -rf .sync/version
  found=
  for config in "$MIRROR"/*/[0-9]*/model.pbtxt; do
    [ -f "$config" ] || continue
    found=yes
    from=${config%/*}
    version=${from#"$MIRROR"/}
    if [ -d "$version" ]; then
      link "$from" "./$version"
    else
      link "$from" .sync/version
      mkdir -p "./${version%/*}"
      mv .sync/version "./$version"
      echo "sync: added $version"
    fi
  done
  # More likely a wrong path than a wish to serve nothing.
  if [ -z "$found" ]; then
    echo "sync: the command left no <model>/<version>/model.pbtxt in \$MIRROR" >&2
    exit 1
  fi
  for version in */[0-9]*; do
    if [ -f "$MIRROR/$version/model.pbtxt" ]; then continue; fi
    mv "./$version" .sync/version
    rm -rf .sync/version
    echo "sync: removed $version"
  done
}

pass() {
  (cd "$MIRROR" && sh -ec "$1")
  publish
}

if [ "$2" = 0 ]; then
  pass "$3"
  exit
fi
# A container's first process ignores signals that it does not trap, and traps run only in `wait`.
trap 'kill $! 2>/dev/null || true; exit 0' TERM INT
while :; do
  sleep "$2" &
  wait $!
  pass "$3" &
  wait $! || echo "sync: failed, and will try again" >&2
done
