"""`--fit`: finds the largest value of a variable with which a cell fits, and leaves no trace of the trials."""
