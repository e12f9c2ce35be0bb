"""One WORKSPACE for both kinds of source."""

load("@bazel_tools//tools/build_defs/repo:git.bzl", "git_repository")
load("@bazel_tools//tools/build_defs/repo:http.bzl", "http_archive")

def fetch(name, url, commit, **kwargs):
    if url.endswith(".tar.gz"):
        http_archive(name = name, urls = [url], strip_prefix = name, **kwargs)
    else:
        git_repository(name = name, remote = url, commit = commit, **kwargs)
