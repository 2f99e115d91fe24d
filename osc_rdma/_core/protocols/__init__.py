"""The ways in which a transfer is carried out, once its memory has been found."""
