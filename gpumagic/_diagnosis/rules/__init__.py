"""Each rule is a function from the facts to a piece of advice, or to None. A file lists its own in `RULES`."""
