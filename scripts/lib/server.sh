# shellcheck shell=bash
# For scripts that show a server at work.

server_pid=

# Makes a temporary folder the current one. On exit it goes, and so does the server.
enter_scratch_folder() {
  scratch=$(mktemp -d)
  trap 'stop_server; rm -rf "$scratch"' EXIT
  cd "$scratch" || exit
}

# Prints a command, and runs it.
run() {
  printf '$ %s\n' "$*"
  "$@"
}

# start_server FLAG...: waits until it serves, and sets $target and $metrics.
start_server() {
  local command=(sparch-server "$@" --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0)
  printf '$ %s &\n' "${command[*]}"
  : >server.log
  "${command[@]}" 2>server.log &
  server_pid=$!
  until grep -q 'serving gRPC on' server.log; do
    kill -0 "$server_pid" 2>/dev/null || die "the server did not start: $(<server.log)"
    sleep 0.1
  done
  cat server.log
  # shellcheck disable=SC2034
  target=$(sed -n 's/.*serving gRPC on //p' server.log)
  # shellcheck disable=SC2034
  metrics=$(sed -n 's/.*serving metrics on //p' server.log)
}

stop_server() {
  local pid=$server_pid
  server_pid=
  if [[ -n $pid ]] && kill "$pid" 2>/dev/null; then wait "$pid"; fi
}
