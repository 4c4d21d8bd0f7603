"""InternVL 2 to 3.5 and Intern-S1, in OpenGVLab's layout and in transformers'."""
