"""`--split elastic`: chooses where a request's prompt and its stream run."""
