"""The paged KV cache: block accounting, prefix caching, its memory, and pushes to other servers."""
