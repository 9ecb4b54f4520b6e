"""`fmc fix`: correct the orientation and color of the photos in a directory."""
