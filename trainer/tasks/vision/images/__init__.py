"""Decoding, cropping, augmenting and normalising images."""
