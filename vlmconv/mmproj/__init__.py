"""The mmproj file format: reading, describing and comparing files."""
