"""What a folder that runs holds beside the mmproj: the text half, a Modelfile and checksums."""
