#!/bin/sh
# Each rank fails unless its loss has fallen.
exec tools/cli/lockstep run --nproc=2 -- examples/minimal/minimal
