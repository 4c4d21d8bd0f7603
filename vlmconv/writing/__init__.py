"""From typed contents to bytes: in parallel, into a file or a digest. Nothing here decides what is written."""
