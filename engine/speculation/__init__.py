"""Speculative decoding: proposers guess a sequence's next tokens, and the next step verifies them.

The model samples at each drafted position as it would have anyway, and a draft token is accepted
only if it equals that sample. So nothing in this folder can change a token, except that a GPU
rounds differently for another number of rows.
"""
