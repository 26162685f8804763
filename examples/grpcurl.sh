#!/usr/bin/env bash
# Streams an answer from kvrelay, sets a deadline, cancels, and reads an error's reason.
#
#     examples/grpcurl.sh 127.0.0.1:50051
#
# Needs grpcurl and jq. Set KVRELAY_API_KEY if the server needs a key.
set -euo pipefail
address=${1:?usage: grpcurl.sh HOST:PORT}

# Without -import-path and -proto, grpcurl asks the server for the protocol by reflection.
flags=(-plaintext -import-path "$(dirname "$0")/../protos" -proto kvrelay/v1/inference.proto)
if [[ ${KVRELAY_API_KEY:-} ]]; then
    flags+=(-expand-headers -H 'authorization: Bearer ${KVRELAY_API_KEY}') # not shown by ps
fi

generate() { # SAMPLING [FLAG...]
    local chat='{"messages": [{"role": "user", "content": "Name three rivers."}]}'
    grpcurl "${flags[@]}" "${@:2}" -d "{\"chat\": $chat, \"sampling\": $1}" \
        "$address" kvrelay.v1.InferenceService/Generate
}

expect() { # WANTED GOT
    [[ $2 == "$1" ]] || { echo "expected the exit status $1, got $2" >&2; exit 1; }
}

generate '{"max_tokens": 32, "temperature": 0}' |
    jq --unbuffered -j '.text // "", (.usage // empty | "\ntokens: \(.completionTokens)\n")'

# The deadline travels with the call, so the servers stop working when it passes. A failed call
# exits with 64 plus its gRPC code.
long='{"max_tokens": 1000, "ignore_eos": true}'
status=0
generate "$long" -max-time 0.5 >/dev/null 2>&1 || status=$?
expect $((64 + 4)) $status
echo "deadline: DEADLINE_EXCEEDED"

# Ending grpcurl cancels its call. Here jq exits after five messages, and SIGPIPE ends grpcurl.
status=0
generate "$long" | jq -n 'limit(5; inputs)' >/dev/null || status=$?
expect $((128 + 13)) $status
echo "cancel: CANCELLED"

# -format-error writes the status to stderr as JSON. Its details are types of google.rpc, which
# protos/ does not hold, so grpcurl has to ask the server for them.
status=0
failure=$(generate '{"max_tokens": 100000000}' -format-error -use-reflection 2>&1) || status=$?
expect $((64 + 3)) $status
jq -r '"error: \(.details[] | select(.domain == "kvrelay").reason): \(.message)"' <<<"$failure"
