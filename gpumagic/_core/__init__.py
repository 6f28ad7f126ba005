"""Small tools that know nothing of GPUs: errors, interrupts, sizes, and reading or patching others' objects."""
