# shellcheck shell=bash
# Copies programs out of Bazel's tree, so that they run without it. Use it from the repository's root.

patchelf=$(tools/toolchain packaging)/bin/patchelf

# Usage: copy_binary FROM TO SEARCH_PATH
copy_binary() {
  install --mode=755 "$1" "$2"
  "$patchelf" --force-rpath --set-rpath "$3" "$2"
}

# Usage: libraries_below PREFIX PROGRAM
# Prints the libraries that PROGRAM loads from an environment.
libraries_below() {
  LD_LIBRARY_PATH=$1/lib ldd "$2" | grep --only-matching " $1/[^ ]*" | tr -d ' '
}
