# shellcheck shell=bash
# Finds the repository's source files. Use it from the repository's root.

language_of() {
  case ${1##*/} in
    *.cc | *.h | *.cu | *.cuh) echo cpp ;;
    *.bazel | *.bzl | WORKSPACE) echo starlark ;;
    *.py) echo python ;;
    *.sh) echo shell ;;
    *) if head -n 1 "$1" | grep -q -E '^#!.*[ /](ba)?sh$'; then echo shell; fi ;;
  esac
}

# Usage: sources LANGUAGE [PATH...]
# Prints the files in that language that git does not ignore, each followed by a NUL.
sources() {
  local language=$1 file
  shift
  git ls-files -z --cached --others --exclude-standard -- "$@" | while IFS= read -r -d '' file; do
    if [[ -f $file && $(language_of "$file") == "$language" ]]; then printf '%s\0' "$file"; fi
  done
}

# Runs a command on the files that `sources` printed, if there are any.
on_each() { xargs --null --no-run-if-empty "$@"; }
