# shellcheck shell=bash
# What run and repeats share. A failure does not stop them, so that one run shows all that needs fixing.

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." || exit
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
events=()
checks=()
tests_status=0

run_tests() {
  events+=("$scratch/${#events[@]}.json")
  tools/bazel test --keep_going --build_event_json_file="${events[-1]}" "$@" || tests_status=$?
  echo "after $SECONDS s: test $*"
}

check() {
  if "$@"; then checks+=(--passed "$*"); else checks+=(--failed "$*"); fi
  echo "after $SECONDS s: $*"
}

summarize() {
  "$(tools/toolchain lint)/bin/python" .ci/summarize.py "${events[@]}" \
    --bazel-status "$tests_status" "${checks[@]}"
}
