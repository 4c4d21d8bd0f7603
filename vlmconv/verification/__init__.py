"""`verify`: checks that return plain data, and `verdict.decide`, which alone turns them into a status."""
