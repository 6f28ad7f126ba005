"""The words in records: a constant or a function for each message, with its wording for programs and clusters."""
