"""Works out why an allocation failed, for the note after an out-of-memory error."""
