"""What llama.cpp needs and does for each projector type, and checks of a file against that."""
