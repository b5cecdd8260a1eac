#!/bin/bash
# Cargo runs rustc through this, since it has no flags for one program alone. Both inits are linked
# statically, so that an image takes no library from the machine that builds it.
# Some shells would drop those variables of cargo whose names have a hyphen.
case ${CARGO_BIN_NAME:-} in
teesched-init | teesched-sealed-init) exec "$@" -C target-feature=+crt-static ;;
*) exec "$@" ;;
esac
