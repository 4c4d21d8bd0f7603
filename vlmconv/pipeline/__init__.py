"""From a source and options to a plan and its bytes. `convert`, `export` and the lock all run this."""
