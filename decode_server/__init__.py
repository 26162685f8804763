"""The decode role: it leases KV blocks to prefill servers, and generates from them."""
