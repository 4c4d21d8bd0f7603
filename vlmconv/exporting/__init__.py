"""What a folder that runs holds beside the mmproj: the text model, a Modelfile and checksums."""
