#!/bin/sh
# Writes the stubs to ./kvrelayv1. Needs protoc, protoc-gen-go and protoc-gen-go-grpc on PATH.
set -eu
cd "$(dirname "$0")"

module=example.com/client # as in go.mod
files="kvrelay/v1/inference.proto kvrelay/v1/info.proto kvrelay/v1/errors.proto"

# The protos' go_package names no module, so each file is mapped into this one.
options="module=$module"
for file in $files; do
    options="$options,M$file=$module/kvrelayv1"
done
protoc -I ../../protos --go_out="$options:." --go-grpc_out="$options:." $files
