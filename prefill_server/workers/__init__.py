"""`--api-workers`: several processes that are each a whole prefill role, over one engine.

The server's own process is the **main worker**. It also keeps the state that all of them share.
"""
