"""The proxy that preprocesses the images of requests, and the llama-server behind it."""
